// What the host passes to the Hopper backward kernel for head sizes over 256.
#pragma once

#include <cuda.h>

#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha::sm90_wide_backward {

inline constexpr int kBlock = 64;  // The queries of a step, and its keys.

struct Params {
  CUtensorMap query, dout, key, value;  // A box is one swizzle atom of a block.
  BackwardProblem problem;
  Role role;  // dV, dK or dQ.
  // For dQ, it has one tile for each query head, which `q_blocks` has a column for.
  BackwardTileScheduler scheduler;
  TileOrder q_blocks;
};

}  // namespace fmha::sm90_wide_backward
