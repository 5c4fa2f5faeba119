// A warp's matrix products with mma.sync, which every GPU from compute capability 8.0 on has.
//
// The right operand is in shared memory, and serves a few fragments of 16 rows at once. Its type
// `Right` is `Element`, or one of 8 bits that is widened in registers.
#pragma once

#include "arch/matrices.cuh"
#include "tile/fragment.cuh"

namespace fmha {
namespace detail {

// 16 rows by 8 columns, 16 deep.
template <class Element>
FMHA_DEVICE void multiply_add(float* sums, const uint32_t* left, uint32_t near, uint32_t far) {
#define FMHA_MMA(TYPE)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(near), "r"(far))
  if constexpr (std::is_same_v<Element, Float16>) {
    FMHA_MMA("f16");
  } else {
    FMHA_MMA("bf16");
  }
#undef FMHA_MMA
}

// Four 16-bit matrices, from as many or from two of bytes. Of those, the even bytes come first.
template <class Element, class Right, bool kTransposes>
FMHA_DEVICE void load_right(uint32_t (&words)[4], uint32_t row) {
  if constexpr (std::is_same_v<Right, Element>) {
    load_matrices<kTransposes>(words, row);
  } else {
    uint32_t bytes[2];
    load_matrices<kTransposes>(bytes, row);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      words[index] = kTransposes ? widen_bytes<Element, Right>(bytes[index % 2], index / 2)
                                 : widen_bytes<Element, Right>(bytes[index / 2], index % 2);
    }
  }
}

}  // namespace detail

// Where `add_products_along` reads a left operand: 16 rows from `row`, and each later group 64 on.
template <class Matrix>
FMHA_DEVICE LanePlace<Matrix> left_rows(const Matrix& matrix, int row, int panel = 0) {
  const uint32_t lane = anew(lane_index());
  return {matrix, int(row + lane % 16), int(panel * kPanelColumns + lane / 16 * 8)};
}

// sums += left * right^T, with the rows of `right` from `first_row` on. For a `Right` of 8 bits,
// each 16 columns of `left` must have the even ones first.
template <class Element, class Right, int kDepth, int kGroups, int kColumns, class Left,
          class Matrix>
FMHA_DEVICE void add_products_along(Fragment<kColumns> (&sums)[kGroups], LanePlace<Left> left,
                                    const Matrix& right, int first_row = 0) {
  constexpr int kPerWord = std::is_same_v<Right, Element> ? 1 : 2;
  const LanePlace place(right, first_row + lane_index() % 8, lane_index() / 8 % (4 / kPerWord) * 8);
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 32) {
    uint32_t lefts[kGroups][2][4];
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      load_matrices<false>(lefts[index / 2][index % 2],
                           left.plus(index / 2 * 64, depth + index % 2 * 16));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      uint32_t words[4];
      detail::load_right<Element, Right, false>(words, place.plus(column, depth / kPerWord));
#pragma unroll
      for (int index = 0; index < 2 * kGroups; ++index) {
        const int group = index % kGroups, step = index / kGroups;
        detail::multiply_add<Element>(sums[group].values + column / 2, lefts[group][step],
                                      words[2 * step], words[2 * step + 1]);
      }
    }
  }
}

// sums += left * right, with the columns of `right` from `first_column` on, which is a multiple of
// `kColumns`. A `Right` of 8 bits leaves the sums in need of `restore_columns`.
template <class Right, class Element, int kGroups, int kColumns, int kDepth, class Matrix>
FMHA_DEVICE void add_products_across(Fragment<kColumns> (&sums)[kGroups],
                                     const PackedFragment<Element, kDepth> (&left)[kGroups],
                                     const Matrix& right, int first_column = 0) {
  constexpr int kPerWord = std::is_same_v<Right, Element> ? 1 : 2;
  const int own_column = kPerWord == 1 ? lane_index() / 16 * 8 : 0;
  const LanePlace place(right, lane_index() % 16, first_column / kPerWord + own_column);
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t words[4];
      detail::load_right<Element, Right, true>(words, place.plus(depth, column / kPerWord));
#pragma unroll
      for (int index = 0; index < 2 * kGroups; ++index) {
        const int group = index % kGroups, half = index / kGroups;
        detail::multiply_add<Element>(sums[group].values + column / 2 + 4 * half,
                                      left[group].words + depth / 4, words[2 * half],
                                      words[2 * half + 1]);
      }
    }
  }
}

// Undoes an order in which each 16 columns have the even ones first. All lanes call this.
template <int kColumns>
FMHA_DEVICE void restore_columns(Fragment<kColumns>& sums) {
#pragma unroll
  for (int index = 0; index < kLaneRows * kColumns / 16; ++index) {
    const int row = index % kLaneRows, first = index / kLaneRows * 4;
    const float old[] = {sums.at(row, first), sums.at(row, first + 1), sums.at(row, first + 2),
                         sums.at(row, first + 3)};
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
      const int source = slot / 2 * 2 + quad_lane() / 2;
      const float low = __shfl_sync(kAllLanes, old[slot % 2 * 2], source, 4);
      const float high = __shfl_sync(kAllLanes, old[slot % 2 * 2 + 1], source, 4);
      sums.at(row, first + slot) = quad_lane() % 2 ? high : low;
    }
  }
}

// The transpose of 16 columns of `matrix`, from `first_column` on.
template <class Element, class Matrix>
FMHA_DEVICE void load_transposed(PackedFragment<Element, Matrix::kRows>& target,
                                 const Matrix& matrix, int first_column) {
  const uint32_t lane = anew(lane_index());
  const LanePlace place(matrix, lane / 16 * 8 + lane % 8, first_column + (lane & 8));
#pragma unroll
  for (int row = 0; row < Matrix::kRows; row += 16) {
    load_matrices<true>(reinterpret_cast<uint32_t (&)[4]>(target.words[row / 4]),
                        place.plus(row, 0));
  }
}

}  // namespace fmha
