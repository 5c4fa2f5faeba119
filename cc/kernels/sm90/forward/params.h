// What the host passes to the Hopper forward kernel.
#pragma once

#include <cuda.h>

#include "core/scheduler/dense_tile_scheduler.h"

namespace fmha::sm90_forward {

template <class Scheduler>
struct Params {
  CUtensorMap query;       // A box is one panel of a slab.
  CUtensorMap key, value;  // A box is one panel of a block, or of part of a page.
  ForwardProblem problem;
  Scheduler scheduler;
  int* tile_counter;  // After each block's first. It starts at zero, or is null if there are none.
};

}  // namespace fmha::sm90_forward
