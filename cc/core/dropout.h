// Dropout's random bits. docs/masks.md defines them, and they must never change.
//
// Each pair has a 16-bit number. One call of Philox gives the high bytes of 16 keys of one row, bit
// by bit: half-word h holds bit h of them all. So one instruction compares a bit of 32 numbers. The
// low byte decides only one pair in 256, so the 16 keys share one, which is a hash of the rest.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace fmha {

struct PhiloxWords {
  uint32_t at[4];
};

struct WideProduct {
  uint32_t low, high;
};

FMHA_HOST_DEVICE WideProduct wide_product(uint32_t first, uint32_t second) {
#ifdef __CUDA_ARCH__
  // From 64-bit arithmetic, the compiler makes up to three instructions.
  WideProduct product;
  asm("{.reg .b64 both; mul.wide.u32 both, %2, %3; mov.b64 {%0, %1}, both;}"
      : "=r"(product.low), "=r"(product.high)
      : "r"(first), "r"(second));
  return product;
#else
  return {first * second, static_cast<uint32_t>(uint64_t{first} * second >> 32)};
#endif
}

// Philox4x32-7 (Salmon et al., 2011). The seeds are in the counter, so the key is a constant zero.
FMHA_HOST_DEVICE PhiloxWords philox(PhiloxWords words) {
#pragma unroll
  for (uint32_t round = 0; round < 7; ++round) {
    const WideProduct first = wide_product(words.at[0], 0xD2511F53);
    const WideProduct second = wide_product(words.at[2], 0xCD9E8D57);
    words = {{second.high ^ words.at[1] ^ round * 0x9E3779B9u, second.low,
              first.high ^ words.at[3] ^ round * 0xBB67AE85u, first.low}};
  }
  return words;
}

struct alignas(8) HeadSeed {
  uint32_t first, second;

  FMHA_HOST_DEVICE HeadSeed in_stream(int stream) const { return {first ^ stream, second}; }
};

struct Dropout {
  static constexpr int kGroupKeys = 16;

  struct Row {
    int index;
    HeadSeed seed;
  };

  // 16 keys of one row.
  struct Group {
    uint32_t index;
    Row row;

    FMHA_HOST_DEVICE PhiloxWords draw() const {
      return philox({{index, uint32_t(row.index), row.seed.first, row.seed.second}});
    }
  };

  const HeadSeed* seeds = nullptr;  // [batch, query heads]
  float factor = 1;                 // Scales the entries of P that are kept.
  bool has_offsets = false;         // Whether a dense call is part of a longer one.
  // Of the threshold: its low byte, as a word's highest, and each other bit repeated 32 times.
  uint32_t low_byte, high_bits[8];

  void set_threshold(uint32_t threshold) {
    low_byte = threshold << 24;
    for (int bit = 0; bit < 8; ++bit) high_bits[bit] = threshold >> (8 + bit) & 1 ? ~0u : 0u;
  }

  // The keys whose numbers are below the threshold, one group in each half of the word.
  FMHA_HOST_DEVICE uint32_t kept(const Group& low, const Group& high) const {
    const PhiloxWords lows = low.draw(), highs = high.draw();
    const auto wins_ties = [&](const PhiloxWords& words) {
      return (words.at[0] ^ words.at[1] ^ words.at[2] ^ words.at[3]) * 0x9E3779B9u < low_byte;
    };
    uint32_t is_less = (wins_ties(lows) ? 0xffff : 0) | (wins_ties(highs) ? 0xffff0000 : 0);
#pragma unroll
    for (int half = 0; half < 8; ++half) {
      const uint32_t of_low = lows.at[half / 2], of_high = highs.at[half / 2];
      const uint32_t is_zero =
          ~(half % 2 ? of_low >> 16 | (of_high & 0xffff0000) : (of_low & 0xffff) | of_high << 16);
      is_less = (is_zero & is_less) | (high_bits[half] & (is_zero | is_less));
    }
    return is_less;
  }
};

}  // namespace fmha
