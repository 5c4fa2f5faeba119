// Statistics of the norms of a float32 operand's rows, which decide whether float16 can hold them.
#pragma once

#include <cmath>

#include "core/portability.h"

namespace fmha {

// The sizes of one operand's rows, for one key head. Rows of zeros do not count. All fields rise
// from zero. A row's exponent is the biased one of its squared norm.
struct RowNorms {
  // Flags, for rows without an exponent.
  static constexpr uint32_t kNonFinite = 1, kOutOfRange = 2;
  static constexpr int kExponents = 256;

  unsigned long long count, sum, sum_of_squares;
  uint32_t highest, lowest_inverted;
  // In exponents: the most that a column lies below the smallest of 16 neighbouring rows, in all of
  // them.
  uint32_t column_gap;
  uint32_t flags;

  // These are binary logarithms of norms.

  FMHA_HOST_DEVICE int bound() const { return count == 0 ? 0 : int(highest + 3) / 2 - 64; }

  // Dynamic ranges: from the bound down to the smallest row, to one that is small but common, and
  // to a rare one.
  FMHA_HOST_DEVICE float full_range() const { return range_of(kExponents - lowest_inverted); }
  FMHA_HOST_DEVICE float common_range() const { return range_of(below_mean(1.f)); }
  FMHA_HOST_DEVICE float rare_range() const { return min(range_of(below_mean(4.f)), full_range()); }

  // Down to a common row's entry in a column that is small, if only in one document.
  FMHA_HOST_DEVICE float column_range() const { return common_range() + column_gap / 2.f; }

 private:
  FMHA_HOST_DEVICE float below_mean(float deviations) const {
    const float mean = float(sum) / count;
    return mean - deviations * sqrtf(max(float(sum_of_squares) / count - mean * mean, 0.f));
  }

  FMHA_HOST_DEVICE float range_of(float exponent) const {
    return count == 0 ? 0.f : bound() - (exponent - 126.5f) / 2;
  }
};

}  // namespace fmha
