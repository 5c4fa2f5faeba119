// Adds a user's score function to a kernel's configuration.
#pragma once

#include "core/dispatch/features.h"

namespace fmha {

// A family's `Config`, for a kernel with `UserFunction`.
template <class Base, class UserFunction>
struct WithFunction : Base {
  using Function = UserFunction;
  using Params = WithTables<typename Base::Params>;
  static constexpr bool kHasNonlinearFunction = Function::kKeepsScore || Function::kKeepsDerivative;

  static FMHA_HOST_DEVICE constexpr bool always_has(Features features) {
    return (features & kScoreFunction) || Base::always_has(features);
  }
  static FMHA_HOST_DEVICE constexpr bool may_have(Features features) {
    return (features & kScoreFunction) || Base::may_have(features);
  }
  static FMHA_HOST_DEVICE bool has(const ScoreOptions& options, Features features) {
    return (features & kScoreFunction) || Base::has(options, features);
  }

  // Both lie in the kernel's parameters, so this is a constant address. `options` must therefore
  // be the parameter itself, and never a copy.
  static FMHA_DEVICE const ScoreTables& tables(const ScoreOptions& options) {
    const auto* const params = reinterpret_cast<const Params*>(&options);
    const auto* const bytes = reinterpret_cast<const char*>(&options);
    const auto offset = reinterpret_cast<const char*>(&options_in(params->problem)) - bytes;
    return reinterpret_cast<const Params*>(bytes - offset)->tables;
  }

 private:
  static FMHA_DEVICE const ScoreOptions& options_in(const ForwardProblem& problem) {
    return problem.options;
  }
  static FMHA_DEVICE const ScoreOptions& options_in(const BackwardProblem& problem) {
    return problem.forward.options;
  }
};

}  // namespace fmha
