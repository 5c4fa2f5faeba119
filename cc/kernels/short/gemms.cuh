// A warp's GEMMs in the short kernels. Sizes are known only at run time, and count in groups of 16
// rows or keys.
#pragma once

#include "kernels/common/tile/gemm_tf32.cuh"
#include "kernels/common/tile/store.cuh"
#include "kernels/short/instances.h"

namespace fmha::short_attention {

inline constexpr int kSide = ShortLayout::kMaxRows;
using Square = Fragment<kSide>;
using Columns = Fragment<32>;

struct Matrix {
  char* first;
  int stride, bytes;

  FMHA_DEVICE Matrix(char* base, const ShortLayout::Matrix& place)
      : first(base + place.offset), stride(place.stride), bytes(place.bytes) {}

  template <class T>
  FMHA_DEVICE T& at(int row, int byte) const {
    return *reinterpret_cast<T*>(first + row * stride + byte);
  }
  FMHA_DEVICE uint32_t address(int row, int byte) const {
    return cute::cast_smem_ptr_to_uint(first) + row * stride + byte;
  }
};

// A tile's operands in shared memory.
struct Stage {
  char* first;
  const ShortLayout& layout;

  FMHA_DEVICE Matrix operator[](int operand) const { return {first, layout.operands[operand]}; }
};

// `count` is the same for all lanes.
template <class Visit>
FMHA_DEVICE void for_each_group(int count, Visit visit) {
#pragma unroll
  for (int group = 0; group < ShortLayout::kMaxGroups; ++group) {
    if (group > 0 && group >= count) break;
    visit(group);
  }
}

// Calls `visit(index, row)` for a `Square`'s values in those groups of columns.
template <class Visit>
FMHA_DEVICE void for_each_value(int groups, Visit visit) {
  for_each_group(groups, [&](int group) {
#pragma unroll
    for (int index = 8 * group; index < 8 * group + 8; ++index) visit(index, index / 2 % 2);
  });
}

// acc + left * right^T, for the warp's group of `left` and the first `groups` of `right`.
template <class Operand>
FMHA_DEVICE Square product(const Matrix& left, const Matrix& right, int groups, Square acc = {}) {
  const auto load = [](uint32_t (&words)[4], uint32_t address) {
    ldmatrix<false>(words, address);
    if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll
      for (uint32_t& word : words) word = round_to_tf32(__uint_as_float(word));
    }
  };
  const int lane = lane_index();
  const uint32_t of_left = left.address(threadIdx.x / kWarpSize * kWarpRows + lane % 16, lane & 16);
  const uint32_t of_right = right.address(lane / 16 * 8 + lane % 8, lane & 8 ? 16 : 0);
#pragma unroll 2
  for (int depth = 0; depth < left.bytes; depth += 32) {
    uint32_t lefts[4];
    load(lefts, of_left + depth);
    for_each_group(groups, [&](int group) {
      uint32_t words[4];
      load(words, of_right + group * kWarpRows * right.stride + depth);
      mma_m16n8k16<Operand>(acc.values + 8 * group, lefts, words[0], words[1]);
      mma_m16n8k16<Operand>(acc.values + 8 * group + 4, lefts, words[2], words[3]);
    });
  }
  return acc;
}

struct Unchanged {
  FMHA_DEVICE uint32_t operator()(uint32_t word) const { return word; }
};

// left * right, for 32 columns of the first `groups` of `right`, whose words go through `change`.
template <class Operand, class Change = Unchanged>
FMHA_DEVICE Columns multiply(const PackedFragment<Operand, kSide>& left, const Matrix& right,
                             int groups, int column, Change change = {}) {
  Columns acc = {};
  for_each_group(groups, [&](int group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4];
      if constexpr (std::is_same_v<Operand, Tf32>) {
        const int depth = kWarpRows * group + 8 * half;
        left_words(words, left, depth);
        mma_step_tf32(acc.values, words, [&](int row, int chunk) {
          uint4 four = right.at<uint4>(depth + row, 4 * column + 16 * chunk);
          round_to_tf32(four);
          return uint4{change(four.x), change(four.y), change(four.z), change(four.w)};
        });
      } else {
        ldmatrix<true>(words, right.address(kWarpRows * group + lane_index() % 16,
                                            2 * column + 32 * half + (lane_index() & 16)));
        float* const own = acc.values + 8 * half;
        mma_m16n8k16<Operand>(own, left.words + 4 * group, change(words[0]), change(words[1]));
        mma_m16n8k16<Operand>(own + 4, left.words + 4 * group, change(words[2]), change(words[3]));
      }
    }
  });
  restore_tf32_columns<Operand>(acc);
  return acc;
}

// Where a lane's two rows of a result go.
struct Target {
  DataType type;
  void* array;
  int size;
  int rows[kLaneRows];  // Negative for one that does not exist.

  template <class Operand>
  FMHA_DEVICE void store(Columns& acc, int column) const {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      store_row<Operand>(type, array, int64_t{rows[row]} * size + column,
                         rows[row] < 0 ? 0 : size - column, acc, row);
    }
  }
};

// A word with zeros in place of what is not finite.
template <class Operand>
FMHA_DEVICE uint32_t finite_part(uint32_t word) {
  const uint32_t bits = non_finite_bits<Operand>(word);
  if constexpr (std::is_same_v<Operand, Tf32>) return bits ? 0 : word;
  return word & ~((bits >> 15) * 0xffff);
}

// A value that is not finite shows in every row of P V, since zero times NaN is NaN.
FMHA_DEVICE bool has_non_finite_values(Columns& out, int columns) {
  float zero = 0.f;
#pragma unroll
  for (int slot = 0; slot < Columns::kSlots; ++slot) {
    if (slot / 2 * 8 < columns) zero = fmaf(out.at(0, slot), 0.f, zero);
  }
  return any_lane(isnan(zero));
}

// After a product with the values' finite parts: spoils it where rows see the others.
template <class Operand>
FMHA_DEVICE void restore_nan(Columns& out, const PackedFragment<Operand, kSide>& probs,
                             const Matrix& values, int groups, int column) {
  // Moved down a bit, a sign is the number two in each type.
  const Columns seen = multiply(probs, values, groups, column,
                                [](uint32_t word) { return non_finite_bits<Operand>(word) >> 1; });
#pragma unroll
  for (int index = 0; index < kLaneRows * Columns::kSlots; ++index) {
    if (seen.values[index] != 0.f) out.values[index] = NAN;
  }
}

}  // namespace fmha::short_attention
