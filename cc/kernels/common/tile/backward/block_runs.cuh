// Cuts the backward tiles of a masked or general kernel into block runs, with a whole warp.
#pragma once

#include "arch/atomics.cuh"
#include "arch/warp_search.cuh"
#include "core/scheduler/masked_backward_tile.h"

namespace fmha {

// Fills slot `count % 2` with the block run after that in the other slot, of the same tile or of a
// new one. A tile that nothing sees has one block run, without blocks. Each dbias ticket takes
// `kWarps` arrivals at the semaphore.
template <int kWarps, class Tile>
FMHA_DEVICE void find_next_block_run(const BackwardProblem& problem,
                                     const BackwardTileScheduler& scheduler, Tile (&slots)[2],
                                     uint32_t count) {
  Tile& tile = slots[count % 2];
  const Tile& before = slots[count % 2 ^ 1];
  const auto kind_of = [&](int block) {
    return tile.block_kind(problem.forward, block, tile.first_key);
  };
  const auto keep_visible = [&](Range blocks) {
    const Range left = up_to_last_visible(blocks, WarpSearch(), kind_of);
    __syncwarp();
    if (lane_index() == 0) tile.left = left, tile.is_last = left.empty();
    __syncwarp();
  };

  const bool is_first = any_lane(count == 0 || before.is_last);
  if (is_first) {
    if (lane_index() == 0) {
      tile.ordinal = count == 0 ? 0 : before.ordinal + 1;
      tile.init(atomicAdd(problem.scratch.tile_counter, 1), problem, scheduler);
    }
    __syncwarp();
    if (!any_lane(tile.exists())) return;
    while (any_lane(tile.dbias_semaphore &&
                    semaphore_load(tile.dbias_semaphore) < tile.dbias_ticket * kWarps)) {
    }
    keep_visible(tile.left);
  } else {
    copy_with_warp(tile, before);
  }
  const BlockRun block_run = last_block_run(tile.left, WarpSearch(), kind_of);
  if (lane_index() == 0) {
    tile.is_first = is_first, tile.blocks = block_run.blocks, tile.interior = block_run.interior;
  }
  keep_visible({tile.left.begin, block_run.blocks.begin});
}

}  // namespace fmha
