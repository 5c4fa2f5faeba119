// Claims tiles and announces their steps, with a whole warp. For dV and dK a tile has a block of
// keys, and for dQ one of queries.
#pragma once

#include "arch/tma.cuh"
#include "kernels/common/tile/backward/block_runs.cuh"
#include "kernels/sm90/wide_backward/config.cuh"

namespace fmha::sm90_wide_backward {

template <class Config>
class TileScheduler {
 public:
  FMHA_DEVICE TileScheduler(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  template <Role kRole>
  FMHA_DEVICE void run() {
    for (uint32_t count = 0; kRole == Role::kDq ? run_q_block() : run_keys(count); ++count) {
    }
    Barrier& full = shared_.step_pipeline.acquire(state_);
    if (lane_index() == 0) shared_.steps[state_.stage()].tile.first_key = -1, full.arrive();
  }

 private:
  using Tile = typename Config::Tile;
  static constexpr int kNone = -1;

  // These two return false if no tiles are left.

  FMHA_DEVICE bool run_keys(uint32_t count) {
    Tile& tile = shared_.tiles[Config::kHasBlockRuns ? count % 2 : 0];
    if constexpr (Config::kHasBlockRuns) {
      find_next_block_run<kWarpgroupWarps>(problem_, params_.scheduler, shared_.tiles, count);
    } else {
      if (lane_index() == 0) init(tile, atomicAdd(problem_.scratch.tile_counter, 1));
      __syncwarp();
    }
    if (!any_lane(tile.exists())) return false;
    const bool has_pairs = any_lane(!tile.blocks.empty());
    BackwardStep next = tile.first_step();
#pragma unroll 1
    for (bool is_first = tile.starts_its_keys(), has_more = true; has_more; is_first = false) {
      const BackwardStep place = next;
      has_more = has_pairs && any_lane(params_.scheduler.advance(next, tile.blocks));
      announce(tile, place, is_first, tile.ends_its_keys() && !has_more, has_pairs,
               tile.interior.contains(place.block));
    }
    return true;
  }

  FMHA_DEVICE bool run_q_block() {
    Tile& tile = shared_.tiles[0];
    uint32_t index = 0;
    if (lane_index() == 0) index = atomicAdd(problem_.scratch.tile_counter, 1);
    index = __shfl_sync(kAllLanes, index, 0);
    if (index >= params_.q_blocks.tile_count()) return false;
    const auto [column, rank] = params_.q_blocks.at(index);
    // Under a causal mask, the last queries see the most keys.
    const int block = (problem_.forward.queries - 1) / kBlock - rank;
    if (lane_index() == 0) init(tile, column);
    __syncwarp();

    move_to(tile, ceil_div(problem_.forward.keys, kBlock) * kBlock);
    int next = keys_before(tile, block);
    const bool has_pairs = next != kNone;
    bool is_first = true;
#pragma unroll 1
    do {
      move_to(tile, max(next, 0));
      next = keys_before(tile, block);
      announce(tile, {block, 0}, is_first, next == kNone, has_pairs, is_interior(tile, block));
      is_first = false;
    } while (next != kNone);
    return true;
  }

  // One thread.
  FMHA_DEVICE void init(Tile& tile, uint32_t index) const {
    if constexpr (Config::kHasBlockRuns) {
      tile.init(index, problem_, params_.scheduler);
    } else {
      tile.init(index, problem_, params_.scheduler, kBlock, kBlock);
    }
  }

  static FMHA_DEVICE void move_to(Tile& tile, int first_key) {
    __syncwarp();
    if (lane_index() == 0) tile.first_key = first_key;
    __syncwarp();
  }

  // The first key of the last block before the tile's that a q_block sees.
  FMHA_DEVICE int keys_before(const Tile& tile, int block) const {
    int end;  // In blocks.
    if constexpr (Config::kHasBlockRuns) {
      end = tile.ticket_at(problem_.forward, block);
    } else {
      const Range rows = tile.visibility.live_part({block * kBlock, (block + 1) * kBlock});
      const Range* const of_query = tile.keys_of_query;
      Range keys = tile.visibility.keys_of_any(rows);
      if (of_query && !rows.empty())
        keys = {of_query[rows.begin].begin, of_query[rows.end - 1].end};
      keys.end = min(keys.end, tile.first_key);
      end = keys.empty() ? 0 : ceil_div(keys.end, kBlock);
    }
    return __shfl_sync(kAllLanes, end == 0 ? kNone : (end - 1) * kBlock, 0);
  }

  FMHA_DEVICE bool is_interior(const Tile& tile, int block) const {
    if constexpr (Config::kHasBlockRuns) {
      return tile.block_kind(problem_.forward, block, tile.first_key) == BlockKind::kFull;
    } else {
      const Range first = tile.queries_of(tile.first_key);
      const Range last = tile.queries_of(tile.first_key + kBlock - 1);
      return KeyBlocks{}.inside(first.within(last), kBlock).contains(block);
    }
  }

  FMHA_DEVICE void announce(const Tile& tile, BackwardStep place, bool is_first, bool is_last,
                            bool has_pairs, bool is_interior) {
    auto& step = shared_.steps[state_.stage()];
    Barrier& full = shared_.step_pipeline.acquire(state_);
    copy_with_warp(step.tile, tile);
    if (cute::elect_one_sync()) {
      step.place = place, step.is_first = is_first, step.is_last = is_last;
      step.has_pairs = has_pairs, step.is_interior = is_interior;
      const int64_t q_block =
          problem_.q_block_index(tile.batch, tile.first_head + place.head, place.block);
      if (has_pairs) load_bytes(step.stats, problem_.scratch.stats + q_block, full);
      full.arrive();
    }
    __syncwarp();
    state_.advance();
  }

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  PipelineState<SharedStorage<Config>::kSteps> state_;
};

}  // namespace fmha::sm90_wide_backward
