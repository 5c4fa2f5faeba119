// A warp's GEMMs in the short kernels. Sizes are known only at run time, and count in groups of 16
// rows or keys.
#pragma once

#include "kernels/common/tile/gemm_tf32.cuh"
#include "kernels/common/tile/store.cuh"
#include "kernels/short/instances.h"

namespace fmha::short_attention {

inline constexpr int kSide = ShortBlocks::kSide;
using Square = Fragment<kSide>;
using Columns = Fragment<ShortLayout::kGemmColumns>;
using Share = ShortLayout::Share;

struct Matrix {
  char* first;
  int stride;
  int first_byte, bytes;  // The part of the operand's rows that it holds.

  FMHA_DEVICE Matrix(char* base, const ShortLayout::Matrix& place, int first_byte = 0)
      : first(base + place.offset),
        stride(place.stride),
        first_byte(first_byte),
        bytes(min(place.bytes - first_byte, place.stride - 16)) {}

  template <class T>
  FMHA_DEVICE T& at(int row, int byte) const {
    return *reinterpret_cast<T*>(first + row * stride + byte);
  }
  FMHA_DEVICE uint32_t address(int row, int byte) const {
    return cute::cast_smem_ptr_to_uint(first) + row * stride + byte;
  }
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

// Calls `run(groups)` with a constant. A branch between groups would keep each one's loads from
// overlapping the MMAs of the one before.
template <class Run>
FMHA_DEVICE void with_constant(int groups, Run run) {
  static_assert(ShortLayout::kMaxGroups == 4);
  if (groups <= 2) {
    groups == 1 ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, 2>{});
  } else {
    groups == 3 ? run(std::integral_constant<int, 3>{}) : run(std::integral_constant<int, 4>{});
  }
}

// An operand of left * right^T.
template <class Operand>
struct KMajor {
  // Of a group, for 32 bytes of its rows.
  struct Words {
    uint32_t at[4];
  };

  uint32_t address;
  int stride;

  // The warp's group.
  static FMHA_DEVICE KMajor left(const Matrix& matrix, const Share& share) {
    return {matrix.address(share.first_row + lane_index() % 16, lane_index() & 16), matrix.stride};
  }
  static FMHA_DEVICE KMajor right(const Matrix& matrix) {
    const int lane = lane_index();
    return {matrix.address(lane / 16 * 8 + lane % 8, lane & 8 ? 16 : 0), matrix.stride};
  }

  FMHA_DEVICE Words load(int byte, int group = 0) const {
    Words words;
    ldmatrix<false>(words.at, address + group * kWarpRows * stride + byte);
    if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll
      for (uint32_t& word : words.at) word = round_to_tf32(__uint_as_float(word));
    }
    return words;
  }

  static FMHA_DEVICE void mma(Square& acc, int group, const Words& left, const Words& right) {
    mma_m16n8k16<Operand>(acc.values + 8 * group, left.at, right.at[0], right.at[1]);
    mma_m16n8k16<Operand>(acc.values + 8 * group + 4, left.at, right.at[2], right.at[3]);
  }
};

// Calls `step(byte, groups)` for each 32 bytes of a row, with a constant for `groups`.
template <class Step>
FMHA_DEVICE void for_each_step(int bytes, int groups, Step step) {
  with_constant(groups, [&](auto constant) {
#pragma unroll(ShortLayout::kMaxGroups / decltype(constant)::value)
    for (int byte = 0; byte < bytes; byte += 32) step(byte, constant);
  });
}

// acc += left * right^T, for the warp's group of `left` and the first `groups` of `right`.
template <class Operand>
FMHA_DEVICE void add_product(Square& acc, const Matrix& left, const Share& share,
                             const Matrix& right, int groups) {
  using Source = KMajor<Operand>;
  const Source of_left = Source::left(left, share), of_right = Source::right(right);
  for_each_step(left.bytes, groups, [&](int byte, auto count) {
    const auto lefts = of_left.load(byte);
#pragma unroll
    for (int group = 0; group < count; ++group)
      Source::mma(acc, group, lefts, of_right.load(byte, group));
  });
}

struct Unchanged {
  FMHA_DEVICE uint32_t operator()(uint32_t word) const { return word; }
};

// acc + left * right, for 32 columns of the first `groups` of `right`, whose words go through
// `change`. In TF32 the columns of `acc` and the result are out of order.
template <class Operand, class Change>
FMHA_DEVICE Columns multiply_unordered(const PackedFragment<Operand, kSide>& left,
                                       const Matrix& right, int groups, int column, Change change,
                                       Columns acc = {}) {
  const auto add_group = [&](int group) {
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
  };
  if constexpr (std::is_same_v<Change, Unchanged>) {
    with_constant(groups, [&](auto count) { for_each_group(count, add_group); });
  } else {
    for_each_group(groups, add_group);  // It is rare, and need only be small.
  }
  return acc;
}

// The same with the result in order.
template <class Operand, class Change = Unchanged>
FMHA_DEVICE Columns multiply(const PackedFragment<Operand, kSide>& left, const Matrix& right,
                             int groups, int column, Change change = {}, Columns acc = {}) {
  acc = multiply_unordered(left, right, groups, column, change, acc);
  restore_tf32_columns<Operand>(acc);
  return acc;
}

// Where a lane's two rows of a result go.
struct Target {
  DataType type;
  void* array;
  int size;
  int rows[kLaneRows];  // Negative for one that does not exist.

  // Writes `product(column, count)` for the warp's share of the columns that `right` holds. The
  // count is of those from `column` on.
  template <class Operand, class Product>
  FMHA_DEVICE void store(const Matrix& right, const Share& share, Product product) const {
    const int count = right.bytes / sizeof(Operand), first = right.first_byte / sizeof(Operand);
#pragma unroll 1
    for (int column = share.first_column; column < count; column += share.column_step) {
      Columns acc = product(column, count - column);
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        store_row<Operand>(type, array, int64_t{rows[row]} * size + first + column,
                           rows[row] < 0 ? 0 : count - column, acc, row);
      }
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
