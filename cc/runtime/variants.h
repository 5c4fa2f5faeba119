// What the kernel families' tables have in common.
#pragma once

#include <string>
#include <vector>

#include "core/problem/forward_problem.h"
#include "core/status.h"

namespace fmha {

template <class Instance>
std::vector<std::string> variant_names(const std::vector<Instance>& instances) {
  std::vector<std::string> names;
  for (const Instance& instance : instances) names.emplace_back(instance.variant->name);
  return names;
}

// Null if there is none.
template <class Instance, class... Details>
const Instance* first_that_takes(const std::vector<Instance>& instances,
                                 const ForwardProblem& problem, Details... details) {
  for (const Instance& instance : instances) {
    if (instance.variant->takes(problem, details...)) return &instance;
  }
  return nullptr;
}

inline Status not_built(const char* pass, const ForwardProblem& problem) {
  return unsupported("this build has no ", pass, " kernel for head sizes ", problem.head_size,
                     " and ", problem.value_size,
                     " and these options; build it without JAX_FMHA_VARIANTS");
}

}  // namespace fmha
