// What the parts of tests._on_cpu share.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <vector>

#include "core/dispatch/forward_choice.h"
#include "core/dispatch/sm90_backward_variants.h"
#include "core/scheduler/backward_tile_scheduler.h"
#include "core/scheduler/planned_tile_scheduler.h"

namespace fmha::testing {

inline constexpr int kNumSms = 132;

template <class Table>
std::vector<const Variant*> candidates_in(const Table& table, const ForwardProblem& problem) {
  std::vector<const Variant*> candidates;
  for (const Variant* variant : table) {
    if (variant->serves(problem, features_of(problem))) candidates.push_back(variant);
  }
  return candidates;
}

inline const Sm90ForwardVariant& choose_variant(const ForwardProblem& problem) {
  return static_cast<const Sm90ForwardVariant&>(
      *choose_sm90_forward(problem, candidates_in(sm90_forward_variants::kAll, problem), kNumSms));
}

inline const Sm90BackwardVariant& choose_backward_variant(ForwardProblem problem) {
  problem.is_planned = false;
  return static_cast<const Sm90BackwardVariant&>(
      *candidates_in(sm90_backward_variants::kAll, problem).at(0));
}

// The handlers by their targets' names. There are none in a build without nvcc.
nanobind::dict cpu_handlers();

// Runs the plan kernel alone, for a problem whose only metadata is its keys' lengths.
void emulate_plan(const ForwardProblem& problem, const PlannedTileScheduler& scheduler,
                  size_t scratch_words);

void bind_emulator(nanobind::module_& module);
void bind_compiler(nanobind::module_& module);
void bind_core(nanobind::module_& module);

}  // namespace fmha::testing
