// The variants of the Hopper backward kernels: tile sizes and supported features.
#pragma once

#include "core/dispatch/variant.h"

namespace fmha {

struct Sm90BackwardVariant : Variant {
  // How the two consumer warpgroups get through a step. Each schedule needs fewer registers for
  // given sizes than the one before, and overlaps less.
  enum class WgSchedule {
    kPingPong,   // Each has 64 keys, and they take turns on the tensor cores.
    kStaggered,  // Each has 64 keys, and they run half a step apart.
    kLean,       // Each has 64 keys, and they meet in every step.
    kRoles,      // They share 64 keys: one accumulates dV, and the other dK.
  };

  static constexpr int kWriters = 2;  // Warps that add to dq_accum, in alternate steps.

  int block_m;
  WgSchedule wg_schedule;
  int dout_stages, dq_stages;  // Buffers for blocks of dO and of dQ.

  constexpr int query_stages() const { return max(dout_stages, 2); }
  constexpr int block_n() const { return wg_schedule == WgSchedule::kRoles ? 64 : 128; }
};

namespace sm90_backward_variants {

using WgSchedule = Sm90BackwardVariant::WgSchedule;

inline constexpr Support kPlain = takes(kVarlen | kSinks);
inline constexpr Support kMasked = kPlain | needs(kRowTable) | takes(kBlockLists);
inline constexpr Support kListed = kMasked | needs(kBlockLists);
inline constexpr Support kFunction = needs(kScoreFunction) | takes(kNonlinearFunction);
inline constexpr Support kGeneral = kMasked | takes(kAllOptions | kAnyFunction);
// With a nonlinear function both roles would apply the score mods, and so stash twice.
inline constexpr Support kInRoles = kMasked | takes(kAllOptions | kScoreFunction);

#define FMHA_VARIANT(NAME, HEAD, VALUE, SUPPORT, ...) \
  inline constexpr Sm90BackwardVariant NAME{{#NAME, HEAD, VALUE, SUPPORT}, __VA_ARGS__};
#include "core/dispatch/sm90_backward_variants.inc"
#undef FMHA_VARIANT

inline constexpr const Variant* kAll[] = {
#define FMHA_VARIANT(NAME, ...) &NAME,
#include "core/dispatch/sm90_backward_variants.inc"
#undef FMHA_VARIANT
};

}  // namespace sm90_backward_variants

namespace sm90_wide_backward_variants {

using sm90_backward_variants::kGeneral, sm90_backward_variants::kPlain;

#define FMHA_VARIANT(NAME, ...) inline constexpr Variant NAME{#NAME, __VA_ARGS__};
#include "core/dispatch/sm90_wide_backward_variants.inc"
#undef FMHA_VARIANT

}  // namespace sm90_wide_backward_variants

}  // namespace fmha
