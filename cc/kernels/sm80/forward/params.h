// What the host passes to the portable forward kernel.
#pragma once

#include "core/scheduler/planned_tile_scheduler.h"

namespace fmha::sm80_forward {

struct Params {
  ForwardProblem problem;
  PlannedTileScheduler scheduler;
  int* tile_counter;  // Tiles claimed after each CTA's first. It starts at zero.
};

}  // namespace fmha::sm80_forward
