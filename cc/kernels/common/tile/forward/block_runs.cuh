// Cuts the tiles of a masked or general kernel into stretches, with a whole warp.
//
// The warp has few registers and time to spare, so it keeps its work in shared memory.
#pragma once

#include "arch/warp_search.cuh"
#include "core/mask/block_runs.h"
#include "core/scheduler/masked_forward_tile.h"

namespace fmha {

template <int kSlabs, int kBlockKeys>
class StretchFinder {
 public:
  using Tile = MaskedTile<kSlabs>;

  // Takes up a tile. It has at least one stretch, which may be a single hidden block.
  FMHA_DEVICE void start(int index, const PlanEntry& entry, const ForwardProblem& problem,
                         const PlannedSchedule& schedule) {
    if (lane_index() == 0) {
      piece_ = tile_.take_place(index, entry, problem, schedule);
      const ScoreOptions& options = problem.options;
      tile_.rows = options.rows + int64_t{tile_.place.batch} * problem.queries + tile_.first_query;
      tile_.is_first = true;
      tile_.needs_bits = options.mask.words;
      const int key_head = tile_.batch_key_head(problem);
      tile_.first_word = options.mask.word_shape.first_of(key_head);
      tile_.first_bias = options.bias.shape.first_of(key_head);
      cells_ = options.mask.cells + options.mask.cell_shape.first_of(key_head);
      if (!options.has_row_masks) {
        tile_.part = kOwnKeys, tile_.is_last = true;
        tile_.take_keys(piece_, key_alignment(problem), schedule, kBlockKeys);
      }
    }
    __syncwarp();
    if (!problem.options.has_row_masks) return;
    const int parts = glance_at_rows(schedule);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) survey(part, problem, schedule);
  }

  // Gives the tile's next stretch. `is_last` says whether to ask again.
  FMHA_DEVICE const Tile& next(const ForwardProblem& problem, const PlannedSchedule& schedule) {
    if (!problem.options.has_row_masks) return tile_;
    const int part =
        parts_[kOwnKeys].left.empty() && !parts_[kGlobalKeys].left.empty() ? kGlobalKeys : kOwnKeys;
    Survey& survey = parts_[part];
    Stretch stretch = {survey.left, survey.left};
    Range left = {};
    if (problem.options.mask.words && !survey.left.empty()) {
      const auto cover_of = mask_cover(survey, problem, schedule);
      stretch = last_stretch(survey.left, WarpSearch(), cover_of);
      // A cell spans sequences, so a neighbour could decide how a block is rounded.
      if (problem.reproducible && !problem.is_dense()) stretch.interior = {};
      left = up_to_last_visible({0, stretch.blocks.begin}, WarpSearch(), cover_of);
    }
    __syncwarp();
    if (lane_index() == 0) {
      survey.left = left;
      tile_.is_last = parts_[kOwnKeys].left.empty() && parts_[kGlobalKeys].left.empty();
      describe(stretch, part);
    }
    __syncwarp();
    return tile_;
  }

  // Without a table of rows, a tile is its only stretch.
  FMHA_DEVICE void take_whole(int index, const PlanEntry& entry, const ForwardProblem& problem,
                              const PlannedSchedule& schedule) {
    if (lane_index() == 0) {
      tile_.become(index, entry, problem, schedule, kBlockKeys);
      tile_.is_first = tile_.is_last = true;
    }
  }

  FMHA_DEVICE const Tile& latest() const { return tile_; }

  // Once a stretch has been passed on.
  FMHA_DEVICE void mark_as_begun() {
    if (lane_index() == 0) tile_.is_first = false;
    __syncwarp();
  }

 private:
  struct Survey {
    Range live_keys;
    int first_key;  // Of block 0.
    Range left;     // The blocks that no stretch has taken yet.
    Sight sights[kSlabs];
  };

  // Returns how many parts are worth a survey, which takes longer than a short tile does.
  FMHA_DEVICE int glance_at_rows(const PlannedSchedule& schedule) {
    const Range tokens = tile_.live_tokens(0, schedule.tile_tokens);
    bool is_scattered = false, has_global_keys = false;
#pragma unroll 1
    for (int token = tokens.begin + lane_index(); token < tokens.end; token += kWarpThreads) {
      is_scattered |= tile_.rows[token].is_scattered != 0;
      has_global_keys |= !tile_.rows[token].keys[kGlobalKeys].empty();
    }
    is_scattered = any_lane(is_scattered);
    if (lane_index() == 0) tile_.needs_bits |= is_scattered, parts_[kGlobalKeys].left = {};
    return any_lane(has_global_keys) ? kPartCount : kGlobalKeys;
  }

  FMHA_DEVICE auto mask_cover(const Survey& survey, const ForwardProblem& problem,
                              const PlannedSchedule& schedule) const {
    return [&](int block) {
      const Range tokens = tile_.live_tokens(0, schedule.tile_tokens);
      const int first = tile_.first_key + survey.first_key + block * kBlockKeys -
                        tile_.rows[tokens.begin].mask_origin;
      return problem.options.mask.cover(cells_, tokens.from(-tile_.first_query),
                                        {first, first + kBlockKeys});
    };
  }

  FMHA_DEVICE void survey(int part, const ForwardProblem& problem,
                          const PlannedSchedule& schedule) {
    Survey& survey = parts_[part];
    const Range bounds = tile_.visibility.live_keys();
    Sight whole;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Range tokens = tile_.live_tokens(slab * schedule.slab_tokens, schedule.slab_tokens);
      const Sight sight = sight_of(tile_.rows, tokens, part, bounds.from(-tile_.first_key));
      whole.add(sight.any, false);
      if (lane_index() == 0) survey.sights[slab] = sight;
    }
    if (lane_index() == 0) {
      Range keys = whole.any.from(tile_.first_key);
      // Keys between the two parts may be dead.
      survey.live_keys = {keys.begin, part == kGlobalKeys ? keys.end : bounds.end};
      keys.begin &= -key_alignment(problem);
      const KeyBlocks blocks =
          KeyBlocks::covering(keys, kBlockKeys).piece(piece_, tile_.pieces, kBlockKeys);
      survey.first_key = blocks.first_key;
      survey.left = {0, whole.any.empty() ? 0 : blocks.count};
    }
    __syncwarp();
    if (problem.options.mask.words) {
      const Range left =
          up_to_last_visible(survey.left, WarpSearch(), mask_cover(survey, problem, schedule));
      __syncwarp();
      if (lane_index() == 0) survey.left = left;
      __syncwarp();
    }
  }

  // One thread.
  FMHA_DEVICE void describe(const Stretch& stretch, int part) {
    const Survey& survey = parts_[part];
    const bool is_empty = stretch.blocks.empty();
    const KeyBlocks blocks = {is_empty ? 0 : survey.first_key + stretch.blocks.begin * kBlockKeys,
                              is_empty ? 1 : stretch.blocks.end - stretch.blocks.begin};
    tile_.part = part;
    tile_.blocks = blocks;
    tile_.live_keys = is_empty ? Range{} : survey.live_keys;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Sight& sight = survey.sights[slab];
      const Range all = sight.all.from(tile_.first_key).within(tile_.live_keys);
      tile_.interior[slab] =
          blocks.inside(all, kBlockKeys).within(stretch.interior.from(stretch.blocks.begin));
      tile_.last_block_keys[slab] =
          sight.any.end - tile_.first_key - blocks.first_key_of(blocks.count - 1, kBlockKeys);
    }
  }

  Tile tile_;
  Survey parts_[kPartCount];
  const uint8_t* cells_;
  int piece_;
};

}  // namespace fmha
