// The masks and options that need a row table. core/dispatch/features.h gives each a feature.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/dropout.h"
#include "core/fragment_layout.h"
#include "core/mask/block_lists.h"
#include "core/problem/score_function.h"

namespace fmha {

// Masks and row maxima need a positive scale, so kernels move its sign into the scores.
FMHA_HOST_DEVICE float positive_scale(float scale) {
  return fabsf(scale) < FLT_MIN ? 1.f : fabsf(scale);
}
FMHA_HOST_DEVICE float sign_of_scale(float scale) {
  return fabsf(scale) < FLT_MIN ? 0.f : copysignf(1.f, scale);
}

// A forward pass with `masks_pairs` runs again if a result is not finite:
// kernels/common/tile/forward/retry.cuh.
struct Retry {
  int* is_needed = nullptr;  // Null in any other pass.
  // A mainloop tests a word in place, but would hold a bool in a register.
  int is_running = false;
};

struct ScoreOptions {
  const RowInfo* rows = nullptr;      // [batch, queries]
  const int* key_segments = nullptr;  // [batch, keys]
  MaskBits mask;
  BlockLists lists;            // Scratch, which only some kernels use.
  bool has_row_masks = false;  // Or else the table hides only what lengths and windows do.

  float soft_cap = 0;
  BiasArray bias;
  const float* slopes = nullptr;            // [batch, query heads]
  const ScoreFunction* function = nullptr;  // In the host's memory.
  Dropout dropout;
  Retry retry;

  // Whether a key that the kernels load may be hidden from all rows, or belong to other rows' text.
  FMHA_HOST_DEVICE bool masks_pairs() const { return has_row_masks || logits_may_hide(); }
  // By being -inf, in any block.
  FMHA_HOST_DEVICE bool logits_may_hide() const { return bias.values || function; }

  // Clears those of `bits`, for the keys from `first_key` on, that are not in a row's segment.
  // `segments` are its batch element's.
  FMHA_HOST_DEVICE uint32_t in_own_segment(uint32_t bits, int first_key, const RowInfo& row,
                                           const int* segments) const {
    if (key_segments && row.is_scattered) {
#pragma unroll 2
      for (int bit = 0; bit < 32; ++bit) {
        // Joined by `&&`, these become a branch and not a predicated load.
        const bool is_set = bits >> bit & 1;
        int segment = row.segment;
        if (is_set) segment = segments[first_key + bit];
        if (segment != row.segment) bits ^= 1u << bit;
      }
    }
    return bits;
  }
};

}  // namespace fmha
