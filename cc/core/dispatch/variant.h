// A kernel variant: the first columns, which every family's table has.
#pragma once

#include "core/dispatch/features.h"

namespace fmha {

struct Variant {
  const char* name;
  int head_size, value_size;  // The largest it takes. Loads fill smaller ones up with zeros.
  Support support;

  constexpr bool always_has(Features features) const { return (support.required & features) != 0; }
  constexpr bool may_have(Features features) const { return (support.supported & features) != 0; }

  constexpr bool fits(const ForwardProblem& problem) const {
    return problem.head_size <= head_size && problem.value_size <= value_size;
  }
  constexpr bool serves(const ForwardProblem& problem, Features wanted) const {
    return fits(problem) && support.serves(wanted);
  }
};

// Without a score function, which `WithFunction` adds at run time.
template <const auto& kVariant>
using FeaturesOf = KernelFeatures<kVariant.support.required & ~kAnyFunction,
                                  kVariant.support.supported & ~kAnyFunction>;

}  // namespace fmha
