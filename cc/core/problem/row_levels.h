// Statistics of the norms of a float32 operand's rows, which decide whether float16 can hold them.
#pragma once

#include <cmath>

#include "core/portability.h"

namespace fmha {

// The sizes of one operand's rows, for one key head. Rows of zeros do not count. All fields rise
// from zero. A row's level is the exponent field of its squared norm.
struct RowLevels {
  static constexpr uint32_t kNonFinite = 1, kOutOfRange = 2;  // Flags, for rows without a level.
  static constexpr int kLevels = 256;

  uint32_t highest, lowest_inverted, count, flags;
  unsigned long long sum, sum_of_squares;

  // These are binary logarithms of norms.

  FMHA_HOST_DEVICE int bound() const { return count == 0 ? 0 : int(highest + 3) / 2 - 64; }

  // From the bound down to the smallest row, to one that is small but common, and to a rare one.
  FMHA_HOST_DEVICE float depth() const { return depth_of(kLevels - lowest_inverted); }
  FMHA_HOST_DEVICE float common_depth() const { return depth_of(below_mean(1.f)); }
  FMHA_HOST_DEVICE float rare_depth() const { return min(depth_of(below_mean(4.f)), depth()); }

 private:
  FMHA_HOST_DEVICE float below_mean(float deviations) const {
    const float mean = float(sum) / count;
    return mean - deviations * sqrtf(max(float(sum_of_squares) / count - mean * mean, 0.f));
  }

  FMHA_HOST_DEVICE float depth_of(float level) const {
    return count == 0 ? 0.f : bound() - (level - 126.5f) / 2;
  }
};

}  // namespace fmha
