// What the parts of tests._on_cpu share.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "core/dispatch/sm90_backward_variants.h"
#include "core/dispatch/sm90_forward_choice.h"
#include "core/scheduler/backward_tile_scheduler.h"
#include "core/scheduler/split_kv_plan.h"

namespace fmha::testing {

inline constexpr int kNumSms = 132;

inline const Sm90ForwardVariant& choose_variant(const ForwardProblem& problem) {
  return **choose_forward(
      problem, kNumSms, sm90_forward_variants::kAll,
      [](const Sm90ForwardVariant* variant) -> const auto& { return *variant; });
}

inline const Sm90BackwardVariant& choose_backward_variant(const ForwardProblem& problem) {
  const auto& all = sm90_backward_variants::kAll;
  return **std::find_if(std::begin(all), std::end(all), [&](const Sm90BackwardVariant* variant) {
    return variant->takes(problem);
  });
}

// The handlers by their targets' names. There are none in a build without nvcc.
nanobind::dict cpu_handlers();

// Runs the plan kernel alone, for a problem whose only metadata is its keys' lengths.
void emulate_plan(const ForwardProblem& problem, const PlannedTileScheduler& scheduler,
                  size_t scratch_words);

void bind_emulator(nanobind::module_& module);
void bind_core(nanobind::module_& module);

}  // namespace fmha::testing
