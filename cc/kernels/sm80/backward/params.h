// What the host passes to the portable backward kernel.
#pragma once

#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha::portable_backward {

struct Parameters {
  BackwardProblem problem;
  BackwardSchedule schedule;
};

}  // namespace fmha::portable_backward
