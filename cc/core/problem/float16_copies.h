// Which of a float32 call's heads the float16 kernels can take, and at what scales.
//
// float16 has the significand of TF32, but only 30 binades. Each key head's operands are scaled by
// the largest norm of their rows, so nothing overflows. A head goes to the TF32 kernels instead if
// what then underflows could show beside TF32's own rounding.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/problem/backward_problem.h"
#include "core/problem/live_tokens.h"
#include "core/problem/row_norms.h"

namespace fmha {

struct Float16Copies {
  enum Array { kQuery, kKey, kValue, kDout, kDlse, kOut, kArrays };
  static constexpr int kCopied = kDlse;  // The others are only measured.

  // The norms that rows are scaled to. P with its gain, times dO, times V must fit dS.
  static constexpr int kQkNorm = 10, kValueNorm = 3, kDoutNorm = 7;
  static_assert(HeadScales::kProbGain + kValueNorm + kDoutNorm == 15);
  static constexpr int kForwardValueNorm = 15;
  static constexpr int kLeastNormal = -14;
  static constexpr int kLeastNorm = -9;  // Whose subnormal elements still round as well as TF32.

  struct Operand {
    const float* source = nullptr;
    void* copy;
    int elements, tokens, size;
    FastDivmod group_heads;
    LiveTokens live;
    RowNorms* norms;          // [elements, key heads]
    uint32_t* column_maxima;  // [elements, key heads, size]: magnitudes' bits, if it is copied.
  };

  Operand operands[kArrays];
  HeadScales* head_scales;
  int* heads_left;
  size_t cleared_words;  // From `heads_left` on.

  ForwardProblem problem;
  bool is_backward;
  float log_pairs;  // Of the most keys that a row sees, times the root of the value size.

  FMHA_HOST_DEVICE RowNorms norms_of(int array, int element, int key_head) const {
    const Operand& operand = operands[array];
    return operand.source ? operand.norms[element * problem.key_heads + key_head] : RowNorms{};
  }

  FMHA_HOST_DEVICE int value_norm() const { return is_backward ? kValueNorm : kForwardValueNorm; }

  // Which of an operand's elements a batch element reads.
  FMHA_HOST_DEVICE int element_of(int array, int element) const {
    return array == kKey     ? problem.key_batch.element_for(element)
           : array == kValue ? problem.value_batch.element_for(element)
                             : element;
  }

  // The binary logarithm of what an operand is divided by. `element` counts the operand's own.
  FMHA_HOST_DEVICE int log_scale(int array, int element, int key_head) const {
    const RowNorms own = norms_of(array, element, key_head);
    if (array != kDout) return own.bound() - (array == kValue ? value_norm() : kQkNorm);
    // dS is also made of dlse, and of other parts' values, and grows by dropout's factor.
    const int of_values = norms_of(kValue, element_of(kValue, element), key_head).bound();
    const RowNorms out = norms_of(kOut, element, key_head);
    const RowNorms dlse = norms_of(kDlse, element, key_head);
    int bound = own.bound() + int(ceilf(log2f(max(problem.options.dropout.factor, 1.f))));
    if (out.count > 0) bound += max(out.bound() - of_values, 0);
    if (dlse.count > 0) {
      const int of_dlse = dlse.bound() + 1 - of_values;
      bound = own.count > 0 ? max(bound, of_dlse) : of_dlse;
    }
    return bound - kDoutNorm;
  }

  // `least_columns` are the binary logarithms of the smallest column maxima that are not zero.
  FMHA_HOST_DEVICE HeadScales head_scales_of(int element, int key_head,
                                             const float (&least_columns)[kCopied]) const {
    RowNorms norms[kArrays];
    int logs[kCopied];
    uint32_t flags = 0;
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      norms[array] = norms_of(array, element_of(array, element), key_head);
      if (array < kCopied) logs[array] = log_scale(array, element_of(array, element), key_head);
      flags |= norms[array].flags;
    }

    bool fits = !(flags & RowNorms::kOutOfRange);
    const auto times = [&](float factor, int exponent) {
      const float product = ldexpf(factor, exponent);
      fits &= factor == 0.f || (fabsf(product) >= FLT_MIN && fabsf(product) <= FLT_MAX);
      return product;
    };
    const float scale = problem.scales.at(element);
    HeadScales scales = {ldexpf(scale, logs[kQuery] + logs[kKey]), times(1.f, logs[kValue])};
    // Beyond this bound on the logits, both passes must sum S in the same order.
    fits &= fabsf(scales.scale) <= ldexpf(1.f, 14 - 2 * kQkNorm);
    // The retry could not make a NaN score huge.
    fits &= !(flags & RowNorms::kNonFinite) || fabsf(scales.scale) >= 0x1p-25f;
    fits &= max(norms[kQuery].full_range(), norms[kKey].full_range()) <= kQkNorm - kLeastNorm;
    fits &= norms[kValue].full_range() <= value_norm() - kLeastNorm;
    // Each column makes one of the results', so a small one must keep its bits too.
#pragma unroll
    for (int array = 0; array < kCopied; ++array) {
      const RowNorms& own = norms[array];
      if (own.count == 0 || (!is_backward && array != kValue)) continue;
      const float least =
          min(least_columns[array] - own.common_range(), own.bound() - own.column_range());
      fits &= least - logs[array] >= kLeastNormal;
    }
    if (is_backward) {
      const int of_dp = logs[kValue] + logs[kDout], of_ds = of_dp - HeadScales::kProbGain;
      scales.dlse = times(1.f, -of_dp), scales.dlogits = times(1.f, of_ds);
      fits &= abs(of_ds) <= 80;  // dS itself passes through this scale.
      scales.dq = times(problem.scales.values ? 1.f : scale, of_ds + logs[kKey]);
      scales.dk = times(scale, of_ds + logs[kQuery]);
      scales.dv = times(1.f, logs[kDout] - HeadScales::kProbGain);
      fits &= holds_gradients(norms, logs[kDout]);
    }
    return fits ? scales : HeadScales{0.f, 1.f, 0.f, 0.f, 0.f, 0.f, 0.f, true};
  }

 private:
  FMHA_HOST_DEVICE bool holds_gradients(const RowNorms (&norms)[kArrays], int log_dout) const {
    // A few cotangents are always far below the others, and may keep only some of their bits.
    constexpr int kOutlierBits = 6;
    const RowNorms &dout = norms[kDout], &dlse = norms[kDlse];
    const float unused = dout.count > 0 ? log_dout + kDoutNorm - dout.bound() : 0;
    if (unused + dout.full_range() > kDoutNorm - kLeastNorm + kOutlierBits) return false;
    if (unused + dout.common_range() > kDoutNorm - kLeastNorm) return false;
    // A flat row's dS must not be subnormal, even where large queries or keys multiply it. A rare
    // row's may lose a few bits, and ordinary queries and keys lie a few binades below their bound.
    constexpr float kBinades = 30, kRareBits = 2, kOrdinaryRange = 3;
    const auto range_of = [](const RowNorms& rows) {
      return max(rows.common_range(), rows.rare_range() - kRareBits);
    };
    const float of_rows = dout.count > 0 ? unused + range_of(dout) : range_of(dlse);
    const float of_qk = max(norms[kQuery].common_range(), norms[kKey].common_range());
    return of_rows + norms[kValue].common_range() + max(of_qk - kOrdinaryRange, 0.f) + log_pairs <=
           kBinades;
  }
};

}  // namespace fmha
