// A block's S as the 8-bit QK GEMM leaves it, in floats or in integers.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/forward/linear_exp2.cuh"

namespace fmha::sm90_forward {

template <class Config>
struct Scores8Bit {
  static constexpr int kKeys = Config::kBlockN;
  static constexpr bool kAreIntegers = std::is_same_v<typename Config::QkElement, Int8>;
  // Integers with an offset are never negative, and so can be read as subnormal floats.
  static constexpr bool kHaveOffset = Config::kHasLinearExp;
  static constexpr float kOffset = wgmma::IntegerOffset::kValue;
  static constexpr float kUnit = kHaveOffset ? 0x1p22f : 1.f;  // Of `as_floats`.
  // Up to this factor to the exponent, the offset's rounding does not show in `linear_probs`.
  static constexpr float kMaxLinearFactor = kUnit / 16;
  static_assert(!kHaveOffset || Config::kHeadSize * 128 * 127 <= kOffset);

  std::conditional_t<kAreIntegers, uint32_t, float> values[kKeys / 2];

  FMHA_DEVICE Fragment<kKeys> as_floats() const {
    Fragment<kKeys> scores;
#pragma unroll
    for (int index = 0; index < kKeys / 2; ++index) {
      if constexpr (kHaveOffset) {
        scores.values[index] = fma_subnormal(values[index], 0x1p127f, -kOffset / kUnit);
      } else {
        scores.values[index] = std::conditional_t<kAreIntegers, int, float>(values[index]);
      }
    }
    return scores;
  }

  // P = exp2(as_floats() * factor - shift), by `linear_exp2`, and with no conversion.
  FMHA_DEVICE bool linear_probs(const float (&factors)[kLaneRows], const float (&shifts)[kLaneRows],
                                Fp8Fragment<kKeys>& probs) const {
    const auto byte_at = [&](int row, int slot) {
      const float byte_of_zero = fmaf(shifts[row], -kBytesPerBit, kByteOfOne);
      return fma_subnormal(values[slot / 2 * 4 + row * 2 + slot % 2],
                           factors[row] * (kBytesPerBit * 0x1p127f),
                           fmaf(factors[row], -kBytesPerBit * kOffset / kUnit, byte_of_zero));
    };
    return linear_exp2(byte_at, probs);
  }
};

}  // namespace fmha::sm90_forward
