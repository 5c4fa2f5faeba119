// Masks a row of scores to a range of columns.
#pragma once

#include <cmath>

#include "core/fragment_layout.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// Sets one row's scores outside `columns` to -inf. It overwrites, so NaN in a hidden key is gone.
// Going through bits lets the compiler set seven predicates with one instruction (R2P).
template <int kColumns>
FMHA_DEVICE void keep_only(Fragment<kColumns>& scores, int row, Range columns) {
  constexpr int kSlots = Fragment<kColumns>::kSlots;
#pragma unroll
  for (int first_slot = 0; first_slot < kSlots; first_slot += 32) {
    const uint32_t visible = slot_bits(columns, quad_lane(), first_slot);
#pragma unroll
    for (int bit = 0; bit < 32 && first_slot + bit < kSlots; ++bit) {
      float& score = scores.at(row, first_slot + bit);
      score = visible & (1u << bit) ? score : -INFINITY;
    }
  }
}

}  // namespace fmha
