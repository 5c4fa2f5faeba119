// A lane's view of one table of a user's score function: the values at its pairs, and the sums of
// their gradients.
//
// Along a fragment's rows and along its columns, a table's column moves by 1, by -1 or not at all.
// So unrolled, a lane's loads are at constant offsets from one address, and its rows share most.
#pragma once

#include "arch/atomics.cuh"
#include "core/fragment_layout.h"
#include "core/problem/score_function.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha::score_mod {

// With `kIsPacked`, the lane's rows may be of any heads and tokens, and each has its own address.
template <int kColumns, int kRowStep, int kColumnStep, bool kIsPacked>
struct TableLayout {
  static constexpr int kSlots = kColumnStep == 0 ? 1 : Fragment<kColumns>::kSlots;
  static constexpr bool kIsDiagonal = kRowStep != 0 && kColumnStep != 0 && !kIsPacked;
  static constexpr int kRows = kIsPacked || (kRowStep != 0 && kColumnStep == 0) ? kLaneRows : 1;
  // Row 1 lies eight further on, and so has row 0's values two slots later.
  static constexpr int kCount = kIsDiagonal ? kSlots + 2 : kRows * kSlots;

  static FMHA_DEVICE constexpr int index_of(int row, int slot) {
    return kIsDiagonal ? slot + 2 * (1 - row) : row % kRows * kSlots + slot % kSlots;
  }

  // `starts` are the places of the rows' first slots. Only a packed layout reads the second.
  static FMHA_DEVICE int start_of(const int (&starts)[kLaneRows], int index) {
    return kIsPacked && index >= kSlots ? starts[1] : starts[0];
  }

  static FMHA_DEVICE constexpr int offset_of(int index) {
    if (kIsDiagonal) return kColumnStep * (column_of_slot(index, 0) - 8);
    return kColumnStep * column_of_slot(index % kSlots, 0) +
           (kIsPacked ? 0 : 8 * kRowStep * (index / kSlots));
  }
};

// With `kIsEarly` the load stays where it is, ahead of a wait. Otherwise it may move, or go.
template <bool kIsEarly>
FMHA_DEVICE uint32_t load_entry(const uint32_t* address) {
  uint32_t bits;
  if constexpr (kIsEarly) {
    asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm("ld.global.nc.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

template <bool kIsReproducible>
FMHA_DEVICE void add_to_gradient(bool condition, void* sums, int64_t index, float term) {
  condition &= term != 0.f;
  if constexpr (kIsReproducible) {
    const uint32_t bits = __float_as_uint(term), exponent = bits >> 23 & 0xff;
    const int64_t size = int64_t{(bits & 0x7fffff) | 0x800000} << exponent % 16;
    // The last bin stands for NaN, so its terms must not cancel.
    const int64_t whole = exponent / 16 == TableGradient::kBins - 1 ? 1 : term < 0.f ? -size : size;
    red_add_if(condition,
               static_cast<int64_t*>(sums) + index * TableGradient::kBins + exponent / 16, whole);
  } else {
    red_add_if(condition, static_cast<float*>(sums) + index, term);
  }
}

// These sum a lane's terms over the lanes that have the same entries, with keys as rows. Each calls
// `add(condition, offset, sum)`, where the offset is from the start of the lane's first row.

// Eight lanes have the same queries. Each exchange halves a lane's slots.
template <int kKept, int kBit, int kCount, class Add>
FMHA_DEVICE void sum_columns(float (&terms)[kCount], Add add) {
  const bool is_upper = lane_index() & kBit;
#pragma unroll
  for (int slot = 0; slot < kKept; ++slot) {
    const float low = terms[slot], high = terms[slot + kKept];
    terms[slot] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kBit);
  }
  if constexpr (kBit > 4) {
    sum_columns<kKept / 2, kBit / 2>(terms, add);
  } else {
#pragma unroll
    for (int slot = 0; slot < kKept; ++slot)
      add(true, lane_index() / 4 * 4 * kKept + column_of_slot(slot, 0), terms[slot]);
  }
}

// A diagonal goes one column right for each quad. So sums move from quad to quad, 1, 2 and then 4
// on, and as many columns. A lane that passes the end of eight columns sends those before.
template <int kCount, class Add>
FMHA_DEVICE void sum_diagonals(float (&terms)[kCount], Add add) {
  constexpr int kPairs = kCount / 2;
  const int quad = lane_index() / 4, own = quad_lane();
  const auto term = [&](int pair, int odd) {
    return is_below(pair, kPairs) ? terms[2 * pair + odd] : 0.f;
  };
  // All lanes keep their even columns, and neighbouring quads trade the odd ones.
  float sums[kPairs + 1];
  const int first_source = 4 * (quad ^ 1) + (own - quad % 2 & 3);
#pragma unroll
  for (int pair = 0; pair <= kPairs; ++pair) {
    const float sent = quad % 2 == 0 && own == 3 ? term(pair - 1, 1) : term(pair, 1);
    sums[pair] = term(pair, 0) + __shfl_sync(kAllLanes, sent, first_source);
  }
#pragma unroll
  for (int lanes = 1; lanes <= 2; ++lanes) {
    const int source = 4 * (quad ^ 2 * lanes) + (own - lanes & 3);
#pragma unroll
    for (int pair = kPairs; pair >= 0; --pair) {
      const float sent = own + lanes < 4 ? sums[pair] : pair > 0 ? sums[pair - 1] : 0.f;
      sums[pair] += __shfl_sync(kAllLanes, sent, source);
    }
  }
#pragma unroll
  for (int pair = 0; pair <= kPairs; ++pair) add(quad >= 6, 8 * pair - 8, sums[pair]);
}

template <TableAxis kAxis, int kCount, class Add>
FMHA_DEVICE void sum_over_lanes(float (&terms)[kCount], Add add) {
  if constexpr (kAxis == TableAxis::kDistance) {
    sum_diagonals(terms, add);
  } else if constexpr (kAxis == TableAxis::kQuery) {
    sum_columns<kCount / 2, 16>(terms, add);
  } else if constexpr (kAxis == TableAxis::kKey) {
    add(quad_lane() < kLaneRows, 8 * kept_row(), sum_of_pairs(pair_sum(terms)));
  } else {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      terms[0] += __shfl_xor_sync(kAllLanes, terms[0], bit);
    add(lane_index() == 0, 0, terms[0]);
  }
}

}  // namespace fmha::score_mod
