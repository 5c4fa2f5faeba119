// Cuts the forward tiles of a masked or general kernel into block runs, with a whole warp.
//
// The warp has few registers and time to spare, so it keeps its work in shared memory.
#pragma once

#include "arch/warp_search.cuh"
#include "core/mask/block_runs.h"
#include "core/scheduler/masked_forward_tile.h"

namespace fmha {

template <int kWgTiles, int kBlockN>
class BlockRunFinder {
 public:
  using Tile = MaskedForwardTile<kWgTiles>;

  // Takes up a tile. It has at least one block run, which may be a single hidden block.
  FMHA_DEVICE void start(int index, const PlanEntry& entry, const ForwardProblem& problem,
                         const PlannedTileScheduler& scheduler) {
    if (lane_index() == 0) {
      split_ = tile_.locate(index, entry, problem, scheduler);
      const ScoreOptions& options = problem.options;
      cells_ = options.mask.cells + options.mask.cell_shape.first_of(tile_.batch_key_head(problem));
      mask_rows_ = tile_.live_tokens(0, scheduler.tile_tokens).from(-tile_.first_query);
      if (!options.has_row_masks) {
        tile_.interval = kOwnKeys, tile_.is_last = true;
        tile_.take_keys(split_, key_alignment(problem), scheduler, kBlockN);
      }
    }
    __syncwarp();
    if (!problem.options.has_row_masks) return;
    const int intervals = glance_at_rows(scheduler);
#pragma unroll 1
    for (int interval = 0; interval < intervals; ++interval) survey(interval, problem, scheduler);
  }

  // Gives the tile's next block run. `is_last` says whether to ask again.
  FMHA_DEVICE const Tile& next(const ForwardProblem& problem,
                               const PlannedTileScheduler& scheduler) {
    if (!problem.options.has_row_masks) return tile_;
    const int interval = intervals_[kOwnKeys].left.empty() && !intervals_[kGlobalKeys].left.empty()
                             ? kGlobalKeys
                             : kOwnKeys;
    Survey& survey = intervals_[interval];
    BlockRun block_run = {survey.left, survey.left};
    Range left = {};
    if (problem.options.mask.words && !survey.left.empty()) {
      const auto kind_of = mask_block_kind(survey, problem, scheduler);
      block_run = last_block_run(survey.left, WarpSearch(), kind_of);
      // A mask cell spans sequences, so a neighbour could decide how a block is rounded.
      if (problem.reproducible && !problem.is_dense()) block_run.interior = {};
      left = up_to_last_visible({0, block_run.blocks.begin}, WarpSearch(), kind_of);
    }
    __syncwarp();
    if (lane_index() == 0) {
      survey.left = left;
      tile_.is_last = intervals_[kOwnKeys].left.empty() && intervals_[kGlobalKeys].left.empty();
      describe(block_run, interval);
    }
    __syncwarp();
    return tile_;
  }

  // Without a row table, a tile is its only block run.
  FMHA_DEVICE void take_whole(int index, const PlanEntry& entry, const ForwardProblem& problem,
                              const PlannedTileScheduler& scheduler) {
    if (lane_index() == 0) {
      tile_.init(index, entry, problem, scheduler, kBlockN);
      tile_.is_first = tile_.is_last = true;
    }
  }

  FMHA_DEVICE Tile& latest() { return tile_; }

  // Once a block run has been passed on.
  FMHA_DEVICE void mark_as_begun() {
    if (lane_index() == 0) tile_.is_first = false;
    __syncwarp();
  }

 private:
  struct Survey {
    Range live_keys;
    int first_key;  // Of block 0.
    Range left;     // The blocks that no block run has taken yet.
    KeyBounds key_bounds[kWgTiles];
  };

  // Returns how many key intervals are worth a survey, which takes longer than a short tile does.
  FMHA_DEVICE int glance_at_rows(const PlannedTileScheduler& scheduler) {
    const Range tokens = tile_.live_tokens(0, scheduler.tile_tokens);
    bool is_scattered = false, has_global_keys = false;
#pragma unroll 1
    for (int token = tokens.begin + lane_index(); token < tokens.end; token += kWarpSize) {
      is_scattered |= tile_.rows[token].is_scattered != 0;
      has_global_keys |= !tile_.rows[token].keys[kGlobalKeys].empty();
    }
    is_scattered = any_lane(is_scattered);
    if (lane_index() == 0) tile_.needs_bits |= is_scattered, intervals_[kGlobalKeys].left = {};
    return any_lane(has_global_keys) ? kIntervalCount : kGlobalKeys;
  }

  FMHA_DEVICE auto mask_block_kind(const Survey& survey, const ForwardProblem& problem,
                                   const PlannedTileScheduler& scheduler) const {
    return [&](int block) {
      const Range tokens = tile_.live_tokens(0, scheduler.tile_tokens);
      const int first = tile_.first_key + survey.first_key + block * kBlockN -
                        tile_.rows[tokens.begin].mask_origin;
      const Range keys = {first, first + kBlockN};
      const MaskBits& mask = problem.options.mask;
      return mask.table ? mask.kind_in_table(tile_.masks, mask_rows_, keys)
                        : mask.kind_in_cells(cells_, mask_rows_, keys);
    };
  }

  FMHA_DEVICE void survey(int interval, const ForwardProblem& problem,
                          const PlannedTileScheduler& scheduler) {
    Survey& survey = intervals_[interval];
    const Range bounds = tile_.visibility.live_keys();
    KeyBounds whole;
#pragma unroll 1
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      const Range tokens =
          tile_.live_tokens(wg_tile * scheduler.wg_tile_tokens, scheduler.wg_tile_tokens);
      const KeyBounds key_bounds =
          key_bounds_of(tile_.rows, tokens, interval, bounds.from(-tile_.first_key));
      whole.add(key_bounds.any, false);
      if (lane_index() == 0) survey.key_bounds[wg_tile] = key_bounds;
    }
    if (lane_index() == 0) {
      Range keys = whole.any.from(tile_.first_key);
      // Keys between the two intervals may be dead.
      survey.live_keys = {keys.begin, interval == kGlobalKeys ? keys.end : bounds.end};
      keys.begin &= -key_alignment(problem);
      const KeyBlocks blocks =
          KeyBlocks::covering(keys, kBlockN).split(split_, tile_.num_splits, kBlockN);
      survey.first_key = blocks.first_key;
      survey.left = {0, whole.any.empty() ? 0 : blocks.count};
    }
    __syncwarp();
    if (problem.options.mask.words) {
      const Range left = up_to_last_visible(survey.left, WarpSearch(),
                                            mask_block_kind(survey, problem, scheduler));
      __syncwarp();
      if (lane_index() == 0) survey.left = left;
      __syncwarp();
    }
  }

  // One thread.
  FMHA_DEVICE void describe(const BlockRun& block_run, int interval) {
    const Survey& survey = intervals_[interval];
    const bool is_empty = block_run.blocks.empty();
    const KeyBlocks blocks = {is_empty ? 0 : survey.first_key + block_run.blocks.begin * kBlockN,
                              is_empty ? 1 : block_run.blocks.end - block_run.blocks.begin};
    tile_.interval = interval;
    tile_.blocks = blocks;
    tile_.live_keys = is_empty ? Range{} : survey.live_keys;
#pragma unroll 1
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      const KeyBounds& key_bounds = survey.key_bounds[wg_tile];
      const Range all = key_bounds.all.from(tile_.first_key).within(tile_.live_keys);
      tile_.interior[wg_tile] =
          blocks.inside(all, kBlockN).within(block_run.interior.from(block_run.blocks.begin));
      tile_.last_block_keys[wg_tile] =
          key_bounds.any.end - tile_.first_key - blocks.first_key_of(blocks.count - 1, kBlockN);
    }
  }

  Tile tile_;
  Survey intervals_[kIntervalCount];
  const uint8_t* cells_;
  Range mask_rows_;
  int split_;
};

// The same for a tile that has a block list, and so is a single run.
template <int kWgTiles>
class BlockListFinder {
 public:
  using Tile = ListedForwardTile<kWgTiles>;

  FMHA_DEVICE void start(int index, const PlanEntry& entry, const ForwardProblem& problem,
                         const PlannedTileScheduler& scheduler) {
    if (lane_index() == 0) tile_.init(index, entry, problem, scheduler);
    __syncwarp();
  }

  FMHA_DEVICE const Tile& next(const ForwardProblem&, const PlannedTileScheduler&) { return tile_; }
  FMHA_DEVICE void mark_as_begun() {}

 private:
  Tile tile_;
};

}  // namespace fmha
