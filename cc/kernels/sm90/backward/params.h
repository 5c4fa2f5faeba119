// What the host passes to the Hopper backward kernel.
#pragma once

#include <cuda.h>

#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha::sm90_backward {

struct Params {
  CUtensorMap query, dout;  // A box is one swizzle atom of an M block.
  CUtensorMap key, value;   // A box is one swizzle atom of a tile.
  BackwardProblem problem;
  BackwardTileScheduler scheduler;
  bool follows_placeholder;  // Which has waited already: runtime/sm_margin.h.
};

}  // namespace fmha::sm90_backward
