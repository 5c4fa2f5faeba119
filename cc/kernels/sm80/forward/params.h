// What the host passes to the portable forward kernel.
#pragma once

#include "core/scheduler/split_kv_plan.h"

namespace fmha::portable_forward {

struct Parameters {
  ForwardProblem problem;
  PlannedSchedule schedule;
  int* tiles_taken;  // After each block's first. It starts at zero.
};

}  // namespace fmha::portable_forward
