// MMA fragments: a warp's 16 rows of a matrix in registers, as tensor cores lay them out.
//
// Each lane holds part of two rows, eight apart; core/fragment_layout.h says which columns.
#pragma once

#include "arch/numbers.cuh"

namespace fmha {

inline constexpr int kWarpRows = 16;
inline constexpr int kLaneRows = 2;

FMHA_DEVICE int quad_lane() { return lane_index() % 4; }

// Which of its warp's rows a lane's row 0 or 1 is.
FMHA_DEVICE int row_in_warp(int row) { return lane_index() / 4 + 8 * row; }

// What a quad has in common takes half the registers if each lane keeps it for only one row.
FMHA_DEVICE int kept_row() { return threadIdx.x % kLaneRows; }

FMHA_DEVICE float of_kept_row(const float (&both)[kLaneRows]) {
  return kept_row() ? both[1] : both[0];
}

// All lanes call these two.
FMHA_DEVICE void spread_rows(float kept, float (&both)[kLaneRows]) {
  const float other = __shfl_xor_sync(kAllLanes, kept, 1);
  const bool is_odd = kept_row();
  both[0] = is_odd ? other : kept, both[1] = is_odd ? kept : other;
}

// The kept row's sum over a pair of lanes.
FMHA_DEVICE float pair_sum(const float (&both)[kLaneRows]) {
  const bool is_odd = kept_row();
  return (is_odd ? both[1] : both[0]) + __shfl_xor_sync(kAllLanes, is_odd ? both[0] : both[1], 1);
}

// From those, the kept row's sum over the quad.
FMHA_DEVICE float sum_of_pairs(float of_pair) {
  return of_pair + __shfl_xor_sync(kAllLanes, of_pair, 2);
}

// A float32 MMA accumulator.
template <int kColumns>
struct Fragment {
  static constexpr int kSlots = kColumns / 4;

  float values[kLaneRows * kSlots];

  FMHA_DEVICE float& at(int row, int slot) { return values[slot / 2 * 4 + row * 2 + slot % 2]; }

  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < kLaneRows * kSlots; ++index) {
      values[index] *= factors[index / 2 % 2];
    }
  }

  // For rows that are seldom chosen, and may hold NaN. All lanes call this.
  FMHA_DEVICE void clear_rows(const bool (&chosen)[kLaneRows]) {
    if (__builtin_expect(any_lane(chosen[0] || chosen[1]), false)) {
#pragma unroll
      for (int index = 0; index < kLaneRows * kSlots; ++index) {
        if (chosen[index / 2 % 2]) values[index] = 0.f;
      }
    }
  }
};

// What a lane's rows stand to be multiplied by. In place of an accumulator, it records a rescale.
struct RowFactors {
  float of_row[kLaneRows] = {1.f, 1.f};

  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    of_row[0] *= factors[0], of_row[1] *= factors[1];
  }
};

// A 16-bit A operand of an MMA. A word holds the slots 2 * pair and 2 * pair + 1.
template <class Element, int kColumns>
struct PackedFragment {
  static constexpr int kPairs = kColumns / 8, kSlots = 2 * kPairs;

  uint32_t words[kLaneRows * kPairs];

  FMHA_DEVICE uint32_t& at(int row, int pair) { return words[pair * 2 + row]; }

  FMHA_DEVICE float value_at(int row, int slot) {
    return unpack<Element>(at(row, slot / 2), slot % 2);
  }

  // Columns that `source` lacks become zero.
  template <int kSourceColumns>
  FMHA_DEVICE void round_from(const Fragment<kSourceColumns>& source) {
#pragma unroll
    for (int index = 0; index < kLaneRows * kPairs; ++index) {
      words[index] = index < kSourceColumns / 4
                         ? pack<Element>(source.values[2 * index], source.values[2 * index + 1])
                         : 0;
    }
  }
};

// The same in TF32. Within each eight, the other operand must have the even rows first.
template <int kColumns>
struct PackedFragment<Tf32, kColumns> {
  static constexpr int kSlots = kColumns / 4;

  Fragment<kColumns> rounded;

  FMHA_DEVICE float value_at(int row, int slot) { return rounded.at(row, slot); }

  FMHA_DEVICE void round_from(const Fragment<kColumns>& source) {
#pragma unroll
    for (int index = 0; index < kLaneRows * kSlots; ++index)
      rounded.values[index] = __uint_as_float(round_to_tf32(source.values[index]));
  }
};

// The same in e4m3. A word holds four slots, which are not neighbours as the MMA takes them to be.
// So within each 16, the other operand must run in the order of the lanes' slots.
template <int kColumns>
struct Fp8Fragment {
  uint32_t words[kColumns / 8];

  FMHA_DEVICE uint32_t& at(int row, int four) { return words[four * 2 + row]; }

  FMHA_DEVICE void round_from(Fragment<kColumns>& source) {
#pragma unroll
    for (int index = 0; index < kColumns / 8; ++index) {
      const int row = index % 2, slot = index / 2 * 4;
      words[index] = pack_e4m3(source.at(row, slot), source.at(row, slot + 1),
                               source.at(row, slot + 2), source.at(row, slot + 3));
    }
  }
};

}  // namespace fmha
