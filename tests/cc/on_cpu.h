// What the parts of tests._on_cpu share.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "core/dispatch/sm90_backward_variants.h"
#include "core/dispatch/sm90_forward_choice.h"
#include "core/scheduler/backward_tile_scheduler.h"
#include "core/scheduler/split_kv_plan.h"

namespace fmha::testing {

inline constexpr int kMultiprocessors = 132;

inline const ForwardVariant& choose_variant(const ForwardProblem& problem) {
  return **choose_forward(problem, kMultiprocessors, forward_variants::kAll,
                          [](const ForwardVariant* variant) -> const auto& { return *variant; });
}

inline const BackwardVariant& choose_backward_variant(const ForwardProblem& problem) {
  const auto& all = backward_variants::kAll;
  return **std::find_if(std::begin(all), std::end(all),
                        [&](const BackwardVariant* variant) { return variant->takes(problem); });
}

// The handlers by their targets' names. There are none in a build without nvcc.
nanobind::dict cpu_handlers();

// Runs the plan kernel alone, for a problem whose only metadata is its keys' lengths.
void emulate_plan(const ForwardProblem& problem, const PlannedSchedule& schedule,
                  size_t scratch_words);

void bind_emulator(nanobind::module_& module);
void bind_core(nanobind::module_& module);

}  // namespace fmha::testing
