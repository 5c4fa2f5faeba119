// Cuts the tiles of a masked or general kernel into stretches, with a whole warp.
#pragma once

#include "arch/atomics.cuh"
#include "arch/warp_search.cuh"
#include "core/scheduler/masked_backward_tile.h"

namespace fmha {

// Fills slot `count % 2` with the stretch after that in the other slot, of the same tile or of a
// new one. A tile that nothing sees has one stretch, without blocks. `kWarps` each count a bias's
// turn.
template <int kWarps, class Tile>
FMHA_DEVICE void find_next_stretch(const BackwardProblem& problem, const BackwardSchedule& schedule,
                                   Tile (&slots)[2], uint32_t count) {
  Tile& tile = slots[count % 2];
  const Tile& before = slots[count % 2 ^ 1];
  const auto cover_of = [&](int block) {
    return tile.cover(problem.forward, block, tile.first_key);
  };
  const auto keep_visible = [&](Range blocks) {
    const Range left = up_to_last_visible(blocks, WarpSearch(), cover_of);
    __syncwarp();
    if (lane_index() == 0) tile.left = left, tile.is_last = left.empty();
    __syncwarp();
  };

  const bool is_first = any_lane(count == 0 || before.is_last);
  if (is_first) {
    if (lane_index() == 0) {
      tile.ordinal = count == 0 ? 0 : before.ordinal + 1;
      tile.become(atomicAdd(problem.scratch.tiles_taken, 1), problem, schedule);
    }
    __syncwarp();
    if (!any_lane(tile.exists())) return;
    while (any_lane(tile.bias_turns && read_count(tile.bias_turns) < tile.bias_turn * kWarps)) {
    }
    keep_visible(tile.left);
  } else {
    copy_with_warp(tile, before);
  }
  const Stretch stretch = last_stretch(tile.left, WarpSearch(), cover_of);
  if (lane_index() == 0) {
    tile.is_first = is_first, tile.blocks = stretch.blocks, tile.interior = stretch.interior;
  }
  keep_visible({tile.left.begin, stretch.blocks.begin});
}

}  // namespace fmha
