// The options that the plain kernels do not take.
#pragma once

#include <initializer_list>

#include <cfloat>
#include <cmath>

#include "core/dropout.h"
#include "core/fragment_layout.h"
#include "core/mask/pair_arrays.h"

namespace fmha {

// What a kernel can do to its scores.
enum class Scores {
  kPlain,   // Lengths and windows.
  kMasked,  // Any mask. Blocks that it leaves whole still run the plain loop.
  // Any mask and exactly one option, which is compiled in. The bias has the inputs' type.
  kSoftCap,
  kBias,
  kSlopes,
  kDropout,
  kGeneral,  // Any of them, each behind a branch.
};

FMHA_HOST_DEVICE constexpr bool changes_scores(Scores kind) { return kind > Scores::kMasked; }

FMHA_HOST_DEVICE constexpr bool may_have(Scores option, Scores kernel) {
  return kernel == option || kernel == Scores::kGeneral;
}

// All but the plain kernels need a table of rows, which a plain problem lacks.
constexpr bool serves(Scores kernel, Scores problem) {
  return problem == Scores::kPlain ? kernel == problem : may_have(problem, kernel);
}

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
  int* is_needed = nullptr;  // Null in any other.
  // A mainloop tests a word in place, but would hold a bool in a register.
  int is_running = false;
};

struct ScoreOptions {
  const RowInfo* rows = nullptr;      // [batch, queries]
  const int* key_segments = nullptr;  // [batch, keys]
  MaskBits mask;
  bool has_row_masks = false;  // Or else the table hides only what lengths and windows do.

  float soft_cap = 0;
  BiasArray bias;
  const float* slopes = nullptr;  // [batch, query heads]
  Dropout dropout;
  Retry retry;

  // Whether a key that the kernels load may be hidden from all rows, or belong to other rows' text.
  FMHA_HOST_DEVICE bool masks_pairs() const { return has_row_masks || bias.values; }

  // In any kernel but a general one, this is a constant.
  FMHA_HOST_DEVICE bool has(Scores option, Scores kernel = Scores::kGeneral) const {
    if (kernel != Scores::kGeneral) return kernel == option;
    return option == Scores::kSoftCap  ? soft_cap > 0
           : option == Scores::kBias   ? bias.values != nullptr
           : option == Scores::kSlopes ? slopes != nullptr
                                       : dropout.seeds != nullptr;
  }

  FMHA_HOST_DEVICE bool has_changes() const { return has_score_changes() || dropout.seeds; }

  // The least that a kernel must do.
  Scores kind() const {
    Scores kind = rows ? Scores::kMasked : Scores::kPlain;
    for (const Scores option :
         {Scores::kSoftCap, Scores::kBias, Scores::kSlopes, Scores::kDropout}) {
      if (has(option)) kind = changes_scores(kind) ? Scores::kGeneral : option;
    }
    return bias.values && bias.is_float32 ? Scores::kGeneral : kind;
  }

  // Whether the scores go through an option before the softmax. Dropout comes after it.
  FMHA_HOST_DEVICE bool has_score_changes() const { return soft_cap > 0 || bias.values || slopes; }

  // What turns a score, or its tanh under a cap, into a logit.
  FMHA_HOST_DEVICE float factor_after_cap(float scale, Scores kernel = Scores::kGeneral) const {
    return has(Scores::kSoftCap, kernel) ? soft_cap : scale;
  }

  // Adding a bias or a distance applies that factor on the way. Otherwise the softmax does.
  FMHA_HOST_DEVICE float factor_left(float scale, Scores kernel = Scores::kGeneral) const {
    const bool is_applied = has(Scores::kBias, kernel) || has(Scores::kSlopes, kernel);
    return is_applied ? 1.f : factor_after_cap(scale, kernel);
  }

  // Clears those of `bits`, for the keys from `first_key` on, that the boolean mask or scattered
  // segments hide from a row. `segments` are its batch element's, and `words` its row of the mask.
  FMHA_HOST_DEVICE uint32_t without_hidden(uint32_t bits, int first_key, const RowInfo& row,
                                           const int* segments, const uint32_t* words) const {
    if (mask.words) bits &= mask.bits(words, first_key - row.mask_origin);
    if (key_segments && row.is_scattered) {
#pragma unroll 2
      for (int bit = 0; bit < 32; ++bit) {
        if (bits >> bit & 1 && segments[first_key + bit] != row.segment) bits ^= 1u << bit;
      }
    }
    return bits;
  }
};

}  // namespace fmha
