// A warp's GEMMs with mma.sync, which every GPU from compute capability 8.0 on has.
//
// The right operand is in shared memory, and serves a few fragments of 16 rows at once. Its type
// `Right` is `Element`, or one of 8 bits that is widened in registers.
#pragma once

#include "arch/ldmatrix.cuh"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// One MMA with M = 16, N = 8 and K = 16. In TF32 K is 8, which is as many bytes, so a `SmemTile`
// counts each element twice.
template <class Element>
FMHA_DEVICE void mma_m16n8k16(float* acc, const uint32_t* left, uint32_t near, uint32_t far) {
#define FMHA_MMA(DEPTH, TYPE)                                                \
  asm("mma.sync.aligned.m16n8k" DEPTH ".row.col.f32." TYPE "." TYPE          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(near), "r"(far))
  if constexpr (std::is_same_v<Element, Float16>) {
    FMHA_MMA("16", "f16");
  } else if constexpr (std::is_same_v<Element, Tf32>) {
    FMHA_MMA("8", "tf32");
  } else {
    FMHA_MMA("16", "bf16");
  }
#undef FMHA_MMA
}

namespace detail {

// Four 16-bit matrices, from as many or from two of bytes. Of those, the even bytes come first.
template <class Element, class Right, bool kTransposes>
FMHA_DEVICE void load_right(uint32_t (&words)[4], uint32_t row) {
  if constexpr (std::is_same_v<Right, Element>) {
    ldmatrix<kTransposes>(words, row);
  } else {
    uint32_t bytes[2];
    ldmatrix<kTransposes>(bytes, row);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      words[index] = kTransposes ? widen_bytes<Element, Right>(bytes[index % 2], index / 2)
                                 : widen_bytes<Element, Right>(bytes[index / 2], index % 2);
    }
  }
}

// `left_of` gives a group's four words.
template <class Element, int kGroups, int kColumns, class LeftOf>
FMHA_DEVICE void add_16_columns(Fragment<kColumns> (&acc)[kGroups], int column, LeftOf left_of,
                                const uint32_t (&right)[4]) {
#pragma unroll
  for (int index = 0; index < 2 * kGroups; ++index) {
    const int group = index % kGroups, half = index / kGroups;
    mma_m16n8k16<Element>(acc[group].values + column / 2 + 4 * half, left_of(group),
                          right[2 * half], right[2 * half + 1]);
  }
}

// Adds the product with 16 rows of `right`, from `depth` on.
template <class Element, class Right, int kGroups, int kColumns, class LeftOf, class Matrix>
FMHA_DEVICE void mma_step_mn_major(Fragment<kColumns> (&acc)[kGroups], LeftOf left_of,
                                   LanePlace<Matrix> right, int depth) {
  constexpr int kPerWord = std::is_same_v<Right, Element> ? 1 : 2;
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    uint32_t words[4];
    load_right<Element, Right, true>(words, right.plus(depth, column / kPerWord));
    add_16_columns<Element>(acc, column, left_of, words);
  }
}

}  // namespace detail

// Where `gemm_k_major` reads a left operand: 16 rows from `row`, and each later group 64 on.
template <class Matrix>
FMHA_DEVICE LanePlace<Matrix> left_rows(const Matrix& matrix, int row, int atom = 0) {
  const uint32_t lane = opaque(lane_index());
  return {matrix, row + lane % 16, atom * SwizzleAtom::kColumns + lane / 16 * 8};
}

// acc += left * right^T, with the rows of `right` from `first_row` on. For a `Right` of 8 bits,
// each 16 columns of `left` must have the even ones first.
template <class Element, class Right, int kDepth, int kGroups, int kColumns, class Left,
          class Matrix>
FMHA_DEVICE void gemm_k_major(Fragment<kColumns> (&acc)[kGroups], LanePlace<Left> left,
                              const Matrix& right, int first_row = 0) {
  constexpr int kPerWord = std::is_same_v<Right, Element> ? 1 : 2;
  const LanePlace place(right, first_row + lane_index() % 8, lane_index() / 8 % (4 / kPerWord) * 8);
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 32) {
    uint32_t lefts[kGroups][2][4];
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      ldmatrix<false>(lefts[index / 2][index % 2],
                      left.plus(index / 2 * 64, depth + index % 2 * 16));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      uint32_t words[4];
      detail::load_right<Element, Right, false>(words, place.plus(column, depth / kPerWord));
#pragma unroll
      for (int index = 0; index < 2 * kGroups; ++index) {
        const int group = index % kGroups, step = index / kGroups;
        mma_m16n8k16<Element>(acc[group].values + column / 2, lefts[group][step], words[2 * step],
                              words[2 * step + 1]);
      }
    }
  }
}

// The same for a 16-bit `right`, K = 16 at a time, which holds half as much of `left` in registers.
// The groups of `left` are `kGroupStep` rows apart.
template <class Element, int kDepth, int kGroupStep = 64, int kGroups, int kColumns, class Left,
          class Matrix>
FMHA_DEVICE void gemm_k_major_shallow(Fragment<kColumns> (&acc)[kGroups], LanePlace<Left> left,
                                      const Matrix& right, int first_row = 0) {
  const uint32_t lane = opaque(lane_index());
  const LanePlace place(right, first_row + lane / 16 * 8 + lane % 8, lane & 8);
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t lefts[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ldmatrix<false>(lefts[group], left.plus(group * kGroupStep, depth));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t words[4];
      ldmatrix<false>(words, place.plus(column, depth));
      detail::add_16_columns<Element>(acc, column, [&](int group) { return lefts[group]; }, words);
    }
  }
}

// acc += left * right, with the columns of `right` from `first_column` on, which is a multiple of
// `kColumns`. A `Right` of 8 bits leaves `acc` in need of `restore_columns`. With `kFirstRowsLast`,
// K runs backwards, as in `wgmma::gemm_rs`.
template <class Right, bool kFirstRowsLast = false, class Element, int kGroups, int kColumns,
          int kDepth, class Matrix>
FMHA_DEVICE void gemm_mn_major(Fragment<kColumns> (&acc)[kGroups],
                               const PackedFragment<Element, kDepth> (&left)[kGroups],
                               const Matrix& right, int first_column = 0) {
  constexpr int kPerWord = std::is_same_v<Right, Element> ? 1 : 2;
  const int own_column = kPerWord == 1 ? lane_index() / 16 * 8 : 0;
  const LanePlace place(right, lane_index() % 16, first_column / kPerWord + own_column);
#pragma unroll
  for (int step = 0; step < kDepth; step += 16) {
    const int depth = kFirstRowsLast ? kDepth - 16 - step : step;
    detail::mma_step_mn_major<Element, Right>(
        acc, [&](int group) { return left[group].words + depth / 4; }, place, depth);
  }
}

// acc += left^T * right, with both in shared memory. The rows of `acc` are the columns of `left`
// from `first_row` on.
template <class Element, int kGroups, int kColumns, class Left, class Right>
FMHA_DEVICE void gemm_transposed_a(Fragment<kColumns> (&acc)[kGroups], const Left& left,
                                   int first_row, const Right& right, int first_column) {
  const uint32_t lane = opaque(lane_index());
  const LanePlace rows(left, lane / 16 * 8 + lane % 8, first_row + (lane & 8));
  const LanePlace columns(right, lane % 16, first_column + lane / 16 * 8);
#pragma unroll
  for (int depth = 0; depth < Right::kRows; depth += 16) {
    uint32_t lefts[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ldmatrix<true>(lefts[group], rows.plus(depth, kWarpRows * group));
    }
    detail::mma_step_mn_major<Element, Element>(
        acc, [&](int group) { return lefts[group]; }, columns, depth);
  }
}

// acc += left * right, with both in shared memory. The rows of `acc` are those of `left` from
// `first_row` on, in groups that are `kGroupStep` apart.
template <class Element, int kGroupStep = kWarpRows, int kGroups, int kColumns, class Left,
          class Right>
FMHA_DEVICE void gemm_shared_a(Fragment<kColumns> (&acc)[kGroups], const Left& left, int first_row,
                               const Right& right, int first_column) {
  const uint32_t lane = opaque(lane_index());
  const LanePlace rows = left_rows(left, first_row);
  const LanePlace columns(right, lane % 16, first_column + lane / 16 * 8);
#pragma unroll
  for (int depth = 0; depth < Right::kRows; depth += 16) {
    uint32_t lefts[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ldmatrix<false>(lefts[group], rows.plus(kGroupStep * group, depth));
    }
    detail::mma_step_mn_major<Element, Element>(
        acc, [&](int group) { return lefts[group]; }, columns, depth);
  }
}

// Writes a left operand to the rows of `matrix` from `first_row` on.
template <class Element, class Matrix>
FMHA_DEVICE void store_left(Matrix& matrix, int first_row,
                            const PackedFragment<Element, Matrix::kColumns>& left) {
  const uint32_t lane = opaque(lane_index());
  const LanePlace place(matrix, first_row + lane / 4, 0, lane % 4);
#pragma unroll
  for (int index = 0; index < Matrix::kColumns / 4; ++index)
    store_shared_word(place.plus(index % kLaneRows * 8, index / kLaneRows * 8), left.words[index]);
}

// Reads the columns of `matrix` from `first_column` on, as the rows of left operands.
template <class Element, int kGroups, class Matrix>
FMHA_DEVICE void load_transposed(PackedFragment<Element, Matrix::kRows> (&left)[kGroups],
                                 const Matrix& matrix, int first_column) {
  const uint32_t lane = opaque(lane_index());
  const LanePlace rows(matrix, lane / 16 * 8 + lane % 8, first_column + (lane & 8));
#pragma unroll
  for (int index = 0; index < kGroups * Matrix::kRows / 16; ++index) {
    const int group = index % kGroups, depth = index / kGroups * 16;
    ldmatrix<true>(reinterpret_cast<uint32_t (&)[4]>(left[group].words[depth / 4]),
                   rows.plus(depth, kWarpRows * group));
  }
}

// Undoes an order in which each 16 columns have the even ones first. All lanes call this.
template <int kColumns>
FMHA_DEVICE void restore_columns(Fragment<kColumns>& acc) {
#pragma unroll
  for (int index = 0; index < kLaneRows * kColumns / 16; ++index) {
    const int row = index % kLaneRows, first = index / kLaneRows * 4;
    const float old[] = {acc.at(row, first), acc.at(row, first + 1), acc.at(row, first + 2),
                         acc.at(row, first + 3)};
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
      const int source = slot / 2 * 2 + quad_lane() / 2;
      const float low = __shfl_sync(kAllLanes, old[slot % 2 * 2], source, 4);
      const float high = __shfl_sync(kAllLanes, old[slot % 2 * 2 + 1], source, 4);
      acc.at(row, first + slot) = quad_lane() % 2 ? high : low;
    }
  }
}

}  // namespace fmha
