// A warp's TF32 GEMMs whose right operand is MN-major. ldmatrix transposes only 16 bits.
//
// A lane reads four neighbouring columns at once, one for each of four MMAs. So each 32 columns of
// the accumulator are out of order until `restore_tf32_columns`.
#pragma once

#include "kernels/common/tile/gemm_sm80.cuh"

namespace fmha {

inline constexpr int kTf32Columns = 32;  // Of a swizzle atom.

// acc += left * right, for K = 8. `right(row, chunk)` gives 16 bytes of one of those rows.
template <class Right>
FMHA_DEVICE void mma_step_tf32(float* acc, const uint32_t (&left)[4], Right right) {
  const uint4 even = right(2 * quad_lane(), lane_index() / 4);
  const uint4 odd = right(2 * quad_lane() + 1, lane_index() / 4);
  mma_m16n8k16<Tf32>(acc, left, even.x, odd.x), mma_m16n8k16<Tf32>(acc + 4, left, even.y, odd.y);
  mma_m16n8k16<Tf32>(acc + 8, left, even.z, odd.z);
  mma_m16n8k16<Tf32>(acc + 12, left, even.w, odd.w);
}

// The left operand for that, from the eight columns of a fragment that start at `depth`.
template <int kDepth>
FMHA_DEVICE void left_words(uint32_t (&words)[4], const PackedFragment<Tf32, kDepth>& left,
                            int depth) {
#pragma unroll
  for (int word = 0; word < 4; ++word)
    words[word] = __float_as_uint(left.rounded.values[depth / 2 + word % 2 * 2 + word / 2]);
}

// The same from a transposed matrix: `left(row, column)` gives one of 8 by 16 words.
template <class Left>
FMHA_DEVICE void transposed_left_words(uint32_t (&words)[4], Left left) {
#pragma unroll
  for (int word = 0; word < 4; ++word)
    words[word] = left(2 * quad_lane() + word / 2, row_in_warp(word % 2));
}

// All lanes call this. It leaves 16-bit GEMMs' results as they are.
template <class Operand, int kColumns>
FMHA_DEVICE void restore_tf32_columns(Fragment<kColumns>& acc) {
  if constexpr (std::is_same_v<Operand, Tf32>) {
    const Fragment<kColumns> old = acc;
#pragma unroll
    for (int index = 0; index < kColumns / 8; ++index) {
      const int first = index / 4 * 16 + index % 4 / 2 * 2, odd = index % 2;
      uint32_t words[4];
#pragma unroll
      for (int lane = 0; lane < 4; ++lane)
        words[lane] = __float_as_uint(old.values[first + 4 * (lane % 2 * 2 + odd) + lane / 2]);
      quad_transpose(words);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        acc.values[first + 4 * pair + odd] = __uint_as_float(words[pair]);
    }
  }
}

FMHA_DEVICE void round_to_tf32(uint4& chunk) {
  const auto rounded = [](uint32_t word) { return round_to_tf32(__uint_as_float(word)); };
  chunk = {rounded(chunk.x), rounded(chunk.y), rounded(chunk.z), rounded(chunk.w)};
}

}  // namespace fmha
