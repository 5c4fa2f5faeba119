// The compile-time shapes of the Hopper forward kernels.
#pragma once

#include "core/problem/score_options.h"

namespace fmha {

struct Sm90ForwardVariant {
  const char* name;
  int head_size, value_size;  // The largest it takes. Loads fill smaller ones up with zeros.
  int wg_tiles;               // Computing warpgroups, each with 64 query rows.
  int block_n;
  int key_stages;  // Buffers for blocks of keys, and as many for values.
  int query_stages;
  bool early_softmax;  // Spends registers to start on a block's weights while the last are in use.
  int speed;           // A rough guess at its TFLOP/s on long sequences, to compare variants by.
  bool is_planned;     // It follows a plan made on the device, and can read pages.
  Scores scores = Scores::kPlain;
  // Of queries and keys. The 8-bit types take e4m3 values, a soft cap and no other general option.
  DataType product_type = DataType::kFloat16;

  constexpr bool is_mla() const { return head_size > kMaxHeadSize; }

  // One without the code for residuals and retries, which would slow a mainloop even where it is
  // jumped over. The others have no such code, or gain too little to be built twice.
  constexpr bool has_inference_kernel() const {
    return !is_mla() && scores != Scores::kGeneral && scores != Scores::kDropout;
  }
};

namespace sm90_forward_variants {

#define FMHA_FORWARD_VARIANT(NAME, ...) \
  inline constexpr Sm90ForwardVariant NAME{#NAME, __VA_ARGS__};
#include "core/dispatch/sm90_forward_variants.inc"
#undef FMHA_FORWARD_VARIANT

inline constexpr const Sm90ForwardVariant* kAll[] = {
#define FMHA_FORWARD_VARIANT(NAME, ...) &NAME,
#include "core/dispatch/sm90_forward_variants.inc"
#undef FMHA_FORWARD_VARIANT
};

}  // namespace sm90_forward_variants
}  // namespace fmha
