// The compile-time shapes of the Hopper backward kernels.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

struct Sm90BackwardVariant {
  // How the two computing warpgroups get through a step. Each plan needs fewer registers for given
  // sizes than the one before, and overlaps less.
  enum class WgSchedule {
    kStaggered,  // Each has 64 keys, and they run half a step apart.
    kLean,       // Each has 64 keys, and they meet in every step.
    kRoles,      // They share 64 keys: one keeps the value gradient, and one the key gradient.
  };

  const char* name;
  int head_size, value_size;  // The largest it takes. Loads fill smaller ones up with zeros.
  int block_m;
  WgSchedule wg_schedule;
  int dout_stages, dq_stages;  // Buffers for blocks of the output's and the queries' gradients.
  Scores scores = Scores::kPlain;

  constexpr int block_n() const { return wg_schedule == WgSchedule::kRoles ? 64 : 128; }

  bool takes(const ForwardProblem& problem) const {
    return problem.head_size <= head_size && problem.value_size <= value_size &&
           serves(scores, problem.options.kind());
  }
};

namespace sm90_backward_variants {

using WgSchedule = Sm90BackwardVariant::WgSchedule;

#define FMHA_BACKWARD_VARIANT(NAME, ...) \
  inline constexpr Sm90BackwardVariant NAME{#NAME, __VA_ARGS__};
#include "core/dispatch/sm90_backward_variants.inc"
#undef FMHA_BACKWARD_VARIANT

inline constexpr const Sm90BackwardVariant* kAll[] = {
#define FMHA_BACKWARD_VARIANT(NAME, ...) &NAME,
#include "core/dispatch/sm90_backward_variants.inc"
#undef FMHA_BACKWARD_VARIANT
};

}  // namespace sm90_backward_variants
}  // namespace fmha
