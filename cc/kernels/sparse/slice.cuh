// A warp's 16 rows by 128 columns, in registers or in shared memory, and their products.
#pragma once

#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {

template <class Element>
using Slice = PackedFragment<Element, kSliceColumns>;
using StagedSlice = SmemTile<kStepKeys, kSliceColumns>;

// Of `rows` rows of `size` elements, from `first_row` on. The rest is zeros.
template <class Element>
FMHA_DEVICE Slice<Element> load_slice(const void* array, int size, int64_t first_row, int rows,
                                      int first_column) {
  constexpr int kGroups = kSliceColumns / 32;
  uint4 fours[kLaneRows][kGroups];
#pragma unroll
  for (int index = 0; index < kLaneRows * kGroups; ++index) {
    const int row = row_in_warp(index / kGroups);
    const int column = first_column + index % kGroups * 32 + quad_lane() * 8;
    const auto source = static_cast<const Element*>(array) + (first_row + row) * size + column;
    fours[index / kGroups][index % kGroups] =
        row < rows && column < size ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
  }
  Slice<Element> slice;
#pragma unroll
  for (int index = 0; index < kLaneRows * kGroups; ++index) {
    const uint4 four = fours[index / kGroups][index % kGroups];
    uint32_t words[] = {four.x, four.y, four.z, four.w};
    quad_transpose(words);
#pragma unroll
    for (int word = 0; word < 4; ++word)
      slice.at(index / kGroups, index % kGroups * 4 + word) = words[word];
  }
  return slice;
}

// left * right^T
template <class Element>
FMHA_DEVICE Fragment<kStepKeys> product_of_rows(const Slice<Element>& left,
                                                const StagedSlice& right) {
  const uint32_t lane = lane_index();
  const LanePlace place(right, lane / 16 * 8 + lane % 8, lane & 8);
  Fragment<kStepKeys> acc = {};
#pragma unroll
  for (int depth = 0; depth < kSliceColumns; depth += 16) {
    uint32_t words[4];
    ldmatrix<false>(words, place.plus(0, depth));
    mma_m16n8k16<Element>(acc.values, left.words + depth / 4, words[0], words[1]);
    mma_m16n8k16<Element>(acc.values + 4, left.words + depth / 4, words[2], words[3]);
  }
  return acc;
}

// acc += weights * rows, for the columns from `first_column` on. It may skip those past `size`.
template <class Element, int kDepth, class Rows>
FMHA_DEVICE void add_weighted_rows(Fragment<kSliceColumns>& acc,
                                   const PackedFragment<Element, kDepth>& weights, const Rows& rows,
                                   int size, int first_column = 0) {
  const LanePlace place(rows, lane_index() % 16, first_column + lane_index() / 16 * 8);
#pragma unroll
  for (int column = 0; column < kSliceColumns; column += 16) {
    if (column % SwizzleAtom::kColumns == 0 && first_column + column >= size) return;
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16) {
      uint32_t words[4];
      ldmatrix<true>(words, place.plus(depth, column));
      const uint32_t* const left = weights.words + depth / 4;
      mma_m16n8k16<Element>(acc.values + column / 2, left, words[0], words[1]);
      mma_m16n8k16<Element>(acc.values + column / 2 + 4, left, words[2], words[3]);
    }
  }
}

// Of an 8 by 8 matrix, of which each lane has a word.
FMHA_DEVICE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <class Element>
FMHA_DEVICE PackedFragment<Element, 16> transposed(const PackedFragment<Element, 16>& matrix) {
  return {{transposed(matrix.words[0]), transposed(matrix.words[2]), transposed(matrix.words[1]),
           transposed(matrix.words[3])}};
}

// acc += weights * rows, for 16 columns of rows that are in registers.
template <class Element>
FMHA_DEVICE void add_weighted_rows(Fragment<16>& acc, const PackedFragment<Element, 16>& weights,
                                   const Slice<Element>& rows, int column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* const words = rows.words + column / 4 + 2 * half;
    mma_m16n8k16<Element>(acc.values + 4 * half, weights.words, transposed(words[0]),
                          transposed(words[1]));
  }
}

}  // namespace fmha::sparse
