// P in e4m3 without exponentials, for Sage.
//
// The byte of an e4m3 number is nearly 8 * log2(number) + 56. So rounding that expression gives P,
// with exp2 taken as linear between powers of two. Each entry is then off by 3.1% on average, and
// not by the 2.7% of rounding alone, and P underflows three bits sooner.
#pragma once

#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// The bits of a small float16 count in these units, so one conversion rounds and clamps two bytes.
inline constexpr float kByteUnit = 0x1p-24f;
inline constexpr float kBytesPerBit = 8 * kByteUnit;
inline constexpr float kByteOfOne = (56 - 0.46f) * kByteUnit;  // The line averages 4% too high.

// `byte_at(row, slot)` is kByteOfOne + kBytesPerBit * log2(P). Returns whether any entry is too
// large for e4m3. A row with a NaN keeps it, and does not count.
template <class Byte, int kColumns>
FMHA_DEVICE bool linear_exp2(Byte byte_at, Fp8Fragment<kColumns>& probs) {
  constexpr uint32_t kLargestByte = 126, kNan = 0x7fff;
  bool overflows = false;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    uint32_t largest;
#pragma unroll
    for (int four = 0; four < kColumns / 16; ++four) {
      const int slot = 4 * four;
      const uint32_t low = pack_nonnegative_halves(byte_at(row, slot), byte_at(row, slot + 1));
      const uint32_t high = pack_nonnegative_halves(byte_at(row, slot + 2), byte_at(row, slot + 3));
      largest = max_of_halves(four == 0 ? low : max_of_halves(largest, low), high);
      probs.at(row, four) = __byte_perm(low, high, 0x6420);
    }
    largest = ::max(largest >> 16, largest & 0xffff);
    overflows |= kLargestByte < largest && largest < kNan;
  }
  return overflows;
}

}  // namespace fmha
