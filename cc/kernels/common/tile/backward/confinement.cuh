// NaN confinement: keeps a NaN from the gradients of rows and keys that a mask separates from it.
// Their P is zero, but zero times NaN is NaN. So no GEMM operand may hold one, and a row that has
// met one spreads it through its P instead: see `QBlockStats::kNanShift`.
#pragma once

#include "arch/smem_tile.cuh"
#include "core/problem/backward_problem.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// For keys and values. NaN becomes zero. Anything else beyond 2^100 saturates, so that not even
// uninitialised memory overflows in a GEMM.
template <class Element>
FMHA_DEVICE void saturate(uint4& chunk) {
  const auto saturated = [](float value) {
    constexpr float kLargest = std::is_same_v<Element, Float16> ? 65504.f : 0x1p100f;
    return isnan(value) ? 0.f : fminf(fmaxf(value, -kLargest), kLargest);
  };
  const auto of_word = [&](uint32_t word) {
    if constexpr (std::is_same_v<Element, Tf32>) {
      return __float_as_uint(saturated(__uint_as_float(word)));
    } else {
      return pack<Element>(saturated(unpack<Element>(word, false)),
                           saturated(unpack<Element>(word, true)));
    }
  };
  chunk = {of_word(chunk.x), of_word(chunk.y), of_word(chunk.z), of_word(chunk.w)};
}

// A whole warp, for its 16 keys or values. Returns whether it wrote.
template <class Element, class Matrix>
FMHA_DEVICE bool saturate_rows(Matrix& matrix, int first_row) {
  constexpr bool kIsHalf = std::is_same_v<Element, Float16>;
  // One instruction a pair: in bfloat16, the sum of squares overflows long before that limit.
  uint32_t sums[4] = {};
  const uint4* const own = &matrix.chunks[0][first_row][0] + opaque(threadIdx.x) % kWarpSize;
#pragma unroll
  for (int index = 0; index < Matrix::kAtoms * 4; ++index) {
    const uint4 chunk = own[index / 4 * Matrix::kRows * Matrix::kRowChunks + index % 4 * kWarpSize];
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      sums[word] = fma_pairs<Element>(words[word], kIsHalf ? 0 : words[word], sums[word]);
    }
  }
  const uint32_t found = non_finite_bits<Element>(uint4{sums[0], sums[1], sums[2], sums[3]});
  if (__builtin_expect(!any_lane(found), true)) return false;

  matrix.change_rows(first_row, first_row + kWarpRows,
                     [](uint4& chunk) { saturate<Element>(chunk); });
  return true;
}

// A whole warp, for an M block of Q or dO, and the statistics of its q_blocks.
template <class Block>
FMHA_DEVICE void clear_marked_rows(Block& block, const QBlockStats* q_blocks) {
#pragma unroll 1
  for (uint32_t row = opaque(threadIdx.x) % kWarpSize; row < Block::kRows; row += kWarpSize) {
    const float shift = q_blocks[row / kChunkSide].shifts[stats_index(row % kChunkSide)];
    if (!QBlockStats::must_clear(shift)) continue;
#pragma unroll 1
    for (int column = 0; column < Block::kColumns; column += 8) block.chunk_at(row, column) = {};
  }
  __syncwarp();
}

}  // namespace fmha
