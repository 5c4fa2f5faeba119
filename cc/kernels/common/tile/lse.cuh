// A log-sum-exp in two floats. One cannot hold row max + log(sum) once the max is large, as it is
// in a row whose keys all have a bias of -1e9.
#pragma once

#include <cmath>

#include "arch/warp.cuh"

namespace fmha {

struct Lse {
  float high;  // The sum, rounded: what callers see as `lse`.
  float low;   // What that rounding lost. It is never NaN.

  // max * scale + log_sum, with an exact product. A `weight` of zero leaves all of `log_sum` to the
  // low part.
  static FMHA_DEVICE Lse of(float max, float scale, float log_sum, float weight = 1.f) {
    const float high = fmaf(max, scale, log_sum * weight);
    const float low = fmaf(max, scale, -high) + log_sum;
    // NaN becomes zero. A condition would make ptxas hold the register through the mainloop.
    return {high, fmaxf(low, 0.f) + fminf(low, 0.f)};
  }

  FMHA_DEVICE Lse operator+(float term) const { return of(high, 1.f, low + term); }
  FMHA_DEVICE float operator-(Lse other) const { return (high - other.high) + (low - other.low); }
};

FMHA_DEVICE float& high_part(float& lse) { return lse; }
FMHA_DEVICE float& high_part(Lse& lse) { return lse.high; }

// Both pass over a NaN in `other`.
FMHA_DEVICE float max_lse(float one, float other) { return fmaxf(one, other); }
FMHA_DEVICE Lse max_lse(Lse one, Lse other) { return other - one > 0.f ? other : one; }

}  // namespace fmha
