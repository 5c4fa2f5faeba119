// The variants of the portable (SM80 and later) kernels: tile sizes and supported features.
#pragma once

#include "core/dispatch/variant.h"
#include "core/scheduler/pack_gqa.h"

namespace fmha {

struct Sm80ForwardVariant : Variant {
  // How the four warps share a tile.
  enum class Shape {
    kWide,      // Each has 16 rows of every 64.
    kNarrow,    // All have the same 16 rows: a quarter each of the keys, and then of the columns.
    kStreamed,  // As wide, but even Q streams through, and a tile has a slice of the columns.
  };

  Shape shape;
  int wg_tiles, block_n;
  int stages;       // Buffers for blocks of keys, and as many for values.
  int ctas_per_sm;  // As many as registers allow.

  constexpr int wg_tile_rows() const { return shape == Shape::kNarrow ? 16 : kWgTileRows; }

  // As many columns of the output as registers hold.
  constexpr int slice() const { return min(value_size, always_has(kTangents) ? 128 : 256); }

  // Whether it is also built without the code for residuals.
  constexpr bool has_inference_kernel() const {
    return shape == Shape::kWide && !may_have(kRowTable);
  }
};

struct Sm80BackwardVariant : Variant {
  static constexpr int kBlockM = 64;

  Role role;  // If registers cannot hold both, the dK variant runs after the dV one.
  int block_n;
  int warpgroups;  // Two are paired: one has dK, and the other dV.
  int strip;       // The columns of an M block of Q or dO in one buffer.
  int stages;      // Such buffers. A pair has so many for Q, and one for dO.
  int ctas_per_sm;

  // Larger tiles pay only if shared memory holds all `ctas_per_sm`, which takes more than 100 KB.
  constexpr bool needs_large_sm() const { return block_n > 64 || warpgroups > 1; }

  // If `strip` is zero, even K and V stream through, and a launch makes a slice of the columns.
  constexpr bool is_streamed() const { return strip == 0; }
  constexpr int slice() const { return min(head_size, 256); }
};

namespace sm80_forward_variants {

using Shape = Sm80ForwardVariant::Shape;

// These kernels make a plan whether or not the call asks for one.
inline constexpr Support kAnyLayout = takes(kPlan | kVarlen | kPagedKv | kSinks);
inline constexpr Support kAnyOptions =
    takes(kRowTable | kBlockLists | kAllOptions | kScoreFunction);
inline constexpr Support kPlain = kAnyLayout | takes(kResiduals | kMaxLogits);
inline constexpr Support kGeneral = kPlain | kAnyOptions;
inline constexpr Support kJvp = needs(kTangents) | takes(kPlan | kVarlen) | kAnyOptions;
inline constexpr Support kTf32 = needs(kFloat32);
inline constexpr Support kLatents = kAnyLayout | needs(kMla) | takes(kRowTable);
// 8-bit K and V are widened to 16 bits in registers, and Q as it loads.
inline constexpr Support kWidens = needs(k8BitKv) | takes(kE4m3Query | kOtherCaches | kPoolScales);
inline constexpr Support k8Bit = kAnyLayout | kWidens | takes(kInt8Query) | kAnyOptions;

#define FMHA_VARIANT(NAME, HEAD, VALUE, SUPPORT, ...) \
  inline constexpr Sm80ForwardVariant NAME{{#NAME, HEAD, VALUE, SUPPORT}, __VA_ARGS__};
#include "core/dispatch/sm80_forward_variants.inc"
#undef FMHA_VARIANT

}  // namespace sm80_forward_variants

namespace sm80_backward_variants {

inline constexpr Support kPlain = takes(kVarlen | kSinks);
inline constexpr Support kBuiltIn = kPlain | needs(kRowTable) | takes(kBlockLists | kAllOptions);
inline constexpr Support kGeneral = kBuiltIn | takes(kAnyFunction);
inline constexpr Support kTf32 = needs(kFloat32);
inline constexpr Support kSlopes = kBuiltIn | needs(kAlibiGradient);

#define FMHA_VARIANT(NAME, HEAD, VALUE, SUPPORT, ...) \
  inline constexpr Sm80BackwardVariant NAME{{#NAME, HEAD, VALUE, SUPPORT}, __VA_ARGS__};
#include "core/dispatch/sm80_backward_variants.inc"
#undef FMHA_VARIANT

}  // namespace sm80_backward_variants

}  // namespace fmha
