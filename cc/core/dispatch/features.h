// What a call needs of a kernel, and what a kernel declares that it can do.
//
// A call runs only on a variant that supports all its features, so an option that a kernel lacks is
// refused and never ignored.
#pragma once

#include <cstdint>

#include "core/problem/backward_problem.h"

namespace fmha {

using Features = uint32_t;

enum Feature : Features {
  kPlan = 1 << 0,  // Tiles come from core/scheduler/split_kv_plan.h.
  kVarlen = 1 << 1,
  kPagedKv = 1 << 2,
  kMla = 1 << 3,
  k8BitKv = 1 << 4,
  kE4m3Query = 1 << 5,
  kInt8Query = 1 << 6,
  kResiduals = 1 << 7,
  kSinks = 1 << 8,
  kRowTable = 1 << 9,  // Masks beyond lengths and windows. All that follow need it.
  kSoftCap = 1 << 10,
  kBias = 1 << 11,
  kFloat32Bias = 1 << 12,
  kAlibi = 1 << 13,
  kAlibiGradient = 1 << 14,
  kDropout = 1 << 15,
  kBlockLists = 1 << 16,  // The call has room for them. A kernel that only takes it ignores them.
  kScoreFunction = 1 << 17,
  kNonlinearFunction = 1 << 18,  // Its derivatives depend on the score.
  kMaxLogits = 1 << 19,          // Neither this nor the next two need a row table.
  kFloat32 = 1 << 20,
  kTangents = 1 << 21,
  kOtherCaches = 1 << 22,  // e5m2 or int8 keys or values, beside a wider query.
  kPoolScales = 1 << 23,   // One for each token and head of a pool.
  kEndOfFeatures = 1 << 24,
};

// For errors, in the order of the bits.
inline constexpr const char* kFeatureNames[] = {"a plan",
                                                "varlen",
                                                "a paged KV cache",
                                                "MLA",
                                                "8-bit keys",
                                                "e4m3 queries",
                                                "int8 queries",
                                                "residuals",
                                                "sinks",
                                                "a row table",
                                                "a soft cap",
                                                "a bias",
                                                "a float32 bias",
                                                "ALiBi",
                                                "the ALiBi slopes' gradient",
                                                "dropout",
                                                "block lists",
                                                "a score function",
                                                "a nonlinear score function's gradient",
                                                "max logits",
                                                "float32 inputs",
                                                "tangents",
                                                "an e5m2 or int8 cache",
                                                "a cache with scales by token"};
static_assert(1 << sizeof(kFeatureNames) / sizeof(char*) == kEndOfFeatures);

// The score mods of kernels/common/score_mod/score_mod.cuh.
inline constexpr Features kBuiltInMods = kSoftCap | kBias | kAlibi;
inline constexpr Features kScoreMods = kBuiltInMods | kScoreFunction;
// What a general kernel takes, each behind a branch.
inline constexpr Features kAllOptions = kBuiltInMods | kFloat32Bias | kDropout;
// A variant that takes these is compiled again, at run time, for each function.
inline constexpr Features kAnyFunction = kScoreFunction | kNonlinearFunction;

FMHA_HOST_DEVICE constexpr Features feature_if(bool condition, Features feature) {
  return condition ? feature : 0;
}

FMHA_HOST_DEVICE Features features_of(const ScoreOptions& options) {
  // Naming every field makes a new one fail to compile until it has been given a feature here.
  const auto& [rows, key_segments, mask, lists, has_row_masks, soft_cap, bias, slopes, function,
               dropout, retry] = options;
  return feature_if(rows, kRowTable) | feature_if(soft_cap > 0, kSoftCap) |
         feature_if(bias.values, kBias) | feature_if(bias.is_float32, kFloat32Bias) |
         feature_if(slopes, kAlibi) | feature_if(dropout.seeds, kDropout) |
         feature_if(lists.entries, kBlockLists) | feature_if(function, kScoreFunction);
}

FMHA_HOST_DEVICE Features features_of(const ForwardProblem& problem) {
  const bool is_e4m3 = problem.key_type == DataType::kE4m3 && problem.value_type == DataType::kE4m3;
  const bool has_wider_query = is_8_bit(problem.key_type) && !is_8_bit(problem.query_type);
  return features_of(problem.options) | feature_if(has_wider_query && !is_e4m3, kOtherCaches) |
         feature_if(problem.key_scales.is_by_row || problem.value_scales.is_by_row, kPoolScales) |
         feature_if(problem.is_planned, kPlan) | feature_if(problem.query_offsets.values, kVarlen) |
         feature_if(problem.is_paged(), kPagedKv) | feature_if(problem.is_mla, kMla) |
         feature_if(is_8_bit(problem.key_type), k8BitKv) |
         feature_if(problem.query_type == DataType::kE4m3, kE4m3Query) |
         feature_if(problem.query_type == DataType::kInt8, kInt8Query) |
         feature_if(problem.query_type == DataType::kFloat32, kFloat32) |
         feature_if(problem.max_logits.values, kMaxLogits) |
         feature_if(problem.tangents.query, kTangents) |
         feature_if(problem.sums_rounded_probs, kResiduals) | feature_if(problem.sinks, kSinks);
}

FMHA_HOST_DEVICE Features features_of(const BackwardProblem& problem) {
  return features_of(problem.forward) | feature_if(problem.slope_terms, kAlibiGradient) |
         feature_if(problem.has_nonlinear_function, kNonlinearFunction);
}

// A kernel's declaration, such as `needs(kRowTable) | takes(kSinks)`.
struct Support {
  Features required;   // Compiled in, so a call must have them.
  Features supported;  // These include the required ones.

  constexpr Support operator|(Support other) const {
    return {required | other.required, supported | other.supported};
  }
  constexpr bool serves(Features wanted) const {
    return (wanted & ~supported) == 0 && (required & ~wanted) == 0;
  }
};

constexpr Support needs(Features features) { return {features, features}; }
constexpr Support takes(Features features) { return {0, features}; }

// The same inside a kernel: the base of each family's `Config`. Each asks about any of `features`.
template <Features kRequired, Features kSupported>
struct KernelFeatures {
  static FMHA_HOST_DEVICE constexpr bool always_has(Features features) {
    return (kRequired & features) != 0;
  }
  static FMHA_HOST_DEVICE constexpr bool may_have(Features features) {
    return (kSupported & features) != 0;
  }
  // A constant, unless the kernel branches on them.
  static FMHA_HOST_DEVICE bool has(const ScoreOptions& options, Features features) {
    return always_has(features) || (features_of(options) & kSupported & features) != 0;
  }

  static constexpr bool kHasNonlinearFunction = false;  // `WithFunction` may say otherwise.
  static constexpr bool kIsGeneral = (kSupported & ~kRequired & kAllOptions) == kAllOptions;
};

}  // namespace fmha
