// Narrows a row of bfloat16 to float16, for GEMMs with a widened 8-bit cache.
#pragma once

#include "arch/numbers.cuh"

namespace fmha {

// A power of two brings the row to the top of float16's range, which holds its 31 highest binades
// exactly. The lanes of a quad share the row, and take its elements in pairs.
class RowNarrower {
 public:
  FMHA_DEVICE void add(uint32_t pair) {
    largest_ = fmaxf(
        largest_, fmaxf(fabsf(unpack<Bfloat16>(pair, false)), fabsf(unpack<Bfloat16>(pair, true))));
  }

  // Once all have been added. Returns what the narrowed row stands to be multiplied by.
  FMHA_DEVICE float find_unit() {
    const uint32_t unit = (__float_as_uint(quad_max(largest_)) & 0x7f800000) - (14 << 23);
    inverse_ = __uint_as_float((254 << 23) - unit);
    return __uint_as_float(unit);
  }

  FMHA_DEVICE uint32_t operator()(uint32_t pair) const {
    return pack<Float16>(unpack<Bfloat16>(pair, false) * inverse_,
                         unpack<Bfloat16>(pair, true) * inverse_);
  }

 private:
  float largest_ = 0x1p-100f, inverse_;
};

}  // namespace fmha
