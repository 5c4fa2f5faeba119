// Chooses between portable backward kernels with tiles of 128 keys and of 64.
#pragma once

#include <vector>

#include "core/dispatch/backward_choice.h"
#include "core/dispatch/sm80_variants.h"

namespace fmha {

// The unit is what an SM takes for one key and one M block, with tiles of 64 keys.
inline double estimate_backward_time(ForwardProblem problem, const Sm80BackwardVariant& variant,
                                     int num_sms) {
  const int sequences = problem.sequences.value();  // Varlen's are taken to be equally long.
  problem.batch *= sequences;
  problem.queries = ceil_div(problem.queries, sequences);
  problem.keys = ceil_div(problem.keys, sequences);
  const int num_ctas = num_sms * variant.ctas_per_sm;
  const BackwardEstimate estimate(problem, variant.kBlockM, variant.block_n, num_ctas);
  // Tiles of 128 keys halve the additions to dq_accum and the loads of Q and dO. But fewer CTAs are
  // there to work while one changes tiles, which costs a step.
  const bool is_large = variant.block_n > 64;
  const double speed = is_large ? 1.27 : 1;
  const auto steps_with = [&](Splits splits) {
    return estimate.steps_with(splits) + is_large * max(estimate.tiles_with(splits) / num_ctas, 1.);
  };
  const double steps = min(steps_with({1, 1}), steps_with({problem.group_heads, 1}));
  return steps * variant.block_n * variant.ctas_per_sm / speed;
}

// Larger tiles are faster, but compute more pairs that a mask hides, and may leave SMs idle.
inline const Variant* choose_sm80_backward(const ForwardProblem& problem,
                                           const std::vector<const Variant*>& candidates,
                                           int num_sms) {
  const auto& first = static_cast<const Sm80BackwardVariant&>(*candidates.front());
  // Reproducible results must not depend on the batch, and larger tiles take fewer tickets.
  if (first.block_n == 64 || candidates.size() == 1 || problem.reproducible) return &first;
  const auto& second = static_cast<const Sm80BackwardVariant&>(*candidates[1]);
  const auto time = [&](const Sm80BackwardVariant& variant) {
    return estimate_backward_time(problem, variant, num_sms);
  };
  return second.head_size == first.head_size && time(second) < time(first) ? &second : &first;
}

}  // namespace fmha
