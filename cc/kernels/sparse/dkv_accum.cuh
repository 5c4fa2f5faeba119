// Adds a tile's terms to dK and dV, in any of the modes of `DkvAccum`.
//
// A lane adds four slots of its accumulator at a time, beside those of its quad, which fills whole
// sectors. The postprocess puts the columns back in order.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {

// The biased exponent from which the integers' unit follows. Its inverse must be a float too.
FMHA_DEVICE int exponent_of(uint32_t largest) { return max<int>(largest >> 23, 32); }

inline constexpr int kIntegerBits = 30;

// dK or dV of the two keys that are a lane's rows of an accumulator.
class DkvRows {
 public:
  enum Part { kDk, kDv };

  // A negative key gets nothing.
  FMHA_DEVICE DkvRows(const SparseBackwardProblem& problem, int element, int key_head,
                      const int (&keys)[kLaneRows], Part part)
      : accum_(problem.accum), part_(part) {
    const ForwardProblem& attention = problem.forward.attention;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      rows_[row] = keys[row] < 0
                       ? -1
                       : (element * attention.keys + keys[row]) * attention.key_heads + key_head;
      state_[row] = 0;
      if (accum_.mode == DkvAccum::Mode::kAddIntegers && rows_[row] >= 0)
        state_[row] = 254 + kIntegerBits - exponent_of(largest(row)) << 23;
    }
  }

  // `terms` are an accumulator of 16 columns, from `column` on.
  FMHA_DEVICE void add(int column, const float* terms) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float own[] = {terms[2 * row], terms[2 * row + 1], terms[2 * row + 4],
                           terms[2 * row + 5]};
      const int64_t first =
          int64_t{rows_[row]} * accum_.columns + (part_ == kDv ? accum_.key_columns : 0) + column;
      if (rows_[row] < 0) continue;
      if (accum_.mode == DkvAccum::Mode::kAdd) {
        red_add4(static_cast<float*>(accum_.words) + first + 4 * quad_lane(),
                 {own[0], own[1], own[2], own[3]});
      } else if (accum_.mode == DkvAccum::Mode::kMeasure) {
#pragma unroll
        for (const float term : own)
          state_[row] = max(state_[row], __float_as_uint(term) & 0x7fffffff);
      } else {
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) {
          red_add_if(true, static_cast<int64_t*>(accum_.words) + first + 4 * slot + quad_lane(),
                     __float2int_rn(own[slot] * __uint_as_float(state_[row])));
        }
      }
    }
  }

  // All lanes call this after their last `add`.
  FMHA_DEVICE void finish() {
    if (accum_.mode != DkvAccum::Mode::kMeasure) return;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      uint32_t bits = max(state_[row], __shfl_xor_sync(kAllLanes, state_[row], 1));
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 2));
      if (rows_[row] >= 0 && quad_lane() == 0) atomicMax(&largest(row), bits);
    }
  }

 private:
  FMHA_DEVICE uint32_t& largest(int row) const {
    return accum_.largest[2 * int64_t{rows_[row]} + part_];
  }

  const DkvAccum& accum_;
  const Part part_;
  int rows_[kLaneRows];
  uint32_t state_[kLaneRows];  // A float: the largest term so far, or the integers' inverse unit.
};

}  // namespace fmha::sparse
