// What the host passes to the portable backward kernel.
#pragma once

#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha::sm80_backward {

struct Params {
  BackwardProblem problem;
  BackwardTileScheduler scheduler;
};

}  // namespace fmha::sm80_backward
