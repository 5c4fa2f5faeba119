// What the host passes to the Hopper forward kernel.
#pragma once

#include <cuda.h>

#include "core/scheduler/dense_tile_scheduler.h"

namespace fmha::sm90_forward {

template <class Scheduler>
struct Params {
  CUtensorMap query;       // A box is one swizzle atom of a wg_tile.
  CUtensorMap key, value;  // A box is one swizzle atom of a block, or of part of a page.
  ForwardProblem problem;
  Scheduler scheduler;
  // Tiles claimed after each CTA's first. It starts at zero. Null if there are none.
  int* tile_counter;
  bool follows_placeholder;  // Which has waited already: runtime/sm_margin.h.
};

template <class Scheduler>
struct TangentParams : Params<Scheduler> {
  CUtensorMap tangents[3];

  // Of `query`, `key` or `value`.
  FMHA_HOST_DEVICE const CUtensorMap& tangent_of(const CUtensorMap& primal) const {
    return tangents[&primal == &this->query ? 0 : &primal == &this->key ? 1 : 2];
  }
};

}  // namespace fmha::sm90_forward
