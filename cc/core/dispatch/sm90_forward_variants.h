// The variants of the Hopper forward kernels: tile sizes and supported features.
#pragma once

#include "core/dispatch/variant.h"

namespace fmha {

struct Sm90ForwardVariant : Variant {
  int wg_tiles;  // Of 64 query rows, one for each consumer warpgroup.
  int block_n;
  int key_stages;  // Buffers for blocks of keys. Values have as many, or with MLA maybe one more.
  int query_stages;
  bool early_softmax;  // Spends registers to start on a block's P while the last is in use.
  int speed;           // A rough guess at its TFLOP/s on long sequences, to compare variants by.

  // Whether it is also built without the code for residuals and retries, which would slow a
  // mainloop even where it is jumped over. The others have no such code, or gain too little to be
  // built twice.
  constexpr bool has_inference_kernel() const {
    return !may_have(kMla | kDropout | kTangents) && !is_wide() && !widens();
  }

  // Whether it brings an 8-bit cache to the queries' 16 bits, in shared memory.
  constexpr bool widens() const { return may_have(kOtherCaches); }

  // Then O fills two warpgroups.
  constexpr bool is_wide() const { return value_size > 256 && !may_have(kMla); }

  // Otherwise a tile's rows are consecutive tokens of one head. They then share a block list, and
  // a lane's two rows share what they read of a score function's tables.
  constexpr bool packs_gqa() const { return !always_has(kBlockLists | kScoreFunction); }
};

namespace sm90_forward_variants {

inline constexpr Support kDense = takes(kSinks | kResiduals | kMaxLogits);
inline constexpr Support kWithPlan = needs(kPlan) | takes(kVarlen | kPagedKv);
inline constexpr Support kPlanned = kDense | kWithPlan;
inline constexpr Support kMasked = kPlanned | needs(kRowTable) | takes(kBlockLists);
inline constexpr Support kListed = kDense | needs(kPlan | kRowTable | kBlockLists);
inline constexpr Support kFunction = needs(kScoreFunction);
inline constexpr Support kGeneral = kMasked | takes(kAllOptions | kScoreFunction);
inline constexpr Support kLatents = kWithPlan | needs(kMla) | takes(kSinks);
inline constexpr Support kByHead =
    kWithPlan | needs(kPagedKv | k8BitKv) | takes(kSinks | kOtherCaches);
inline constexpr Support kCache = kByHead | takes(kPoolScales);
inline constexpr Support kRows = needs(kRowTable);
inline constexpr Support kGeneralCache = kCache | kRows | takes(kSoftCap | kAlibi | kScoreFunction);
inline constexpr Support kJvp = needs(kPlan | kRowTable | kTangents) | takes(kVarlen | kBlockLists);
inline constexpr Support kGeneralJvp = kJvp | takes(kAllOptions | kScoreFunction);
inline constexpr Support k8Bit =
    kWithPlan | needs(kRowTable | k8BitKv) | takes(kSinks | kSoftCap | kBlockLists);

#define FMHA_VARIANT(NAME, HEAD, VALUE, SUPPORT, ...) \
  inline constexpr Sm90ForwardVariant NAME{{#NAME, HEAD, VALUE, SUPPORT}, __VA_ARGS__};
#include "core/dispatch/sm90_forward_variants.inc"
#undef FMHA_VARIANT

inline constexpr const Variant* kAll[] = {
#define FMHA_VARIANT(NAME, ...) &NAME,
#include "core/dispatch/sm90_forward_variants.inc"
#undef FMHA_VARIANT
};

}  // namespace sm90_forward_variants

}  // namespace fmha
