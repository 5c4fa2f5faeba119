// What the host passes to the portable backward kernel.
#pragma once

#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha::sm80_backward {

struct Params {
  BackwardProblem problem;
  BackwardTileScheduler scheduler;
  int first_column;  // Of a streamed kernel's slice.
};

}  // namespace fmha::sm80_backward
