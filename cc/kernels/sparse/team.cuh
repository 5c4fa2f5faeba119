// The warps that share a tile, and their way through its list.
#pragma once

#include "arch/mbarrier.cuh"
#include "core/fragment_layout.h"
#include "kernels/sparse/slice.cuh"

namespace fmha::sparse {

class Team {
 public:
  FMHA_DEVICE explicit Team(const ForwardProblem& problem)
      : warps_(team_warps(problem)), index_(warp_index() / warps_), slice_(warp_index() % warps_) {}

  FMHA_DEVICE int tile_index() const {
    return blockIdx.x * (blockDim.x / kWarpSize / warps_) + index_;
  }
  FMHA_DEVICE int slice() const { return slice_; }
  FMHA_DEVICE int first_column() const { return slice_ * kSliceColumns; }

  // Adds up the slices' products, in their order.
  FMHA_DEVICE void sum(Fragment<16>& product) {
    // With two buffers, one barrier is enough.
    __shared__ float4 products[2][kMaxCtaWarps][2][kWarpSize];
    if (warps_ == 1) return;
    const auto own = products[buffer_ ^= 1] + index_ * warps_;
    float* const values = product.values;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* const four = values + 4 * half;
      own[slice_][half][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
    sync_threads(1 + index_, warps_ * kWarpSize);
    product = {};
#pragma unroll 1
    for (int slice = 0; slice < warps_; ++slice) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 terms = own[slice][half][lane_index()];
        float* const four = values + 4 * half;
        four[0] += terms.x, four[1] += terms.y, four[2] += terms.z, four[3] += terms.w;
      }
    }
  }

 private:
  const int warps_, index_, slice_;
  int buffer_ = 0;
};

// 16 positions of a list. Lane `i` knows the key of column `i`.
struct Step {
  int key, row;
  uint32_t listed;      // A bit for each key that the query sees.
  int rows[kLaneRows];  // Those that this lane loads.

  FMHA_DEVICE bool exists() const { return listed != 0; }
  FMHA_DEVICE bool lists_slot(int slot) const {
    return listed >> column_of_slot(slot, quad_lane()) & 1;
  }

  template <class T>
  static FMHA_DEVICE T at_slot(T of_column, int slot) {
    return __shfl_sync(kAllLanes, of_column, column_of_slot(slot, quad_lane()));
  }
};

// It runs backwards. A list's first keys are often attention sinks, and each step after them would
// truncate a little of their large terms.
class ListWalk {
 public:
  FMHA_DEVICE ListWalk(const KeyList& list, Range positions)
      : list_(list),
        positions_(list.visible.empty() ? Range{} : positions),
        first_(positions_.empty() ? -kStepKeys : (positions_.end - 1) / kStepKeys * kStepKeys),
        entry_(list.entry_at(position(), positions_)) {}

  // Passes over steps in which the query sees nothing.
  FMHA_DEVICE Step next() {
    Step step = {KeyList::kNone};
    for (; !step.exists() && first_ >= positions_.begin; first_ -= kStepKeys) {
      step.key = list_.key_at(position(), entry_);
      entry_ = list_.entry_at(position() - kStepKeys, positions_);
      step.listed = __ballot_sync(kAllLanes, step.key != KeyList::kNone);
    }
    step.row = list_.row_of(step.key);
    saw_bad_page_ |= step.key != KeyList::kNone && step.row == KeyList::kNone;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      step.rows[row] = __shfl_sync(kAllLanes, step.row, row_in_warp(row));
    return step;
  }

  FMHA_DEVICE bool saw_bad_page() const { return any_lane(saw_bad_page_); }

 private:
  FMHA_DEVICE int position() const { return first_ + lane_index() % kStepKeys; }

  const KeyList& list_;
  const Range positions_;
  int first_;
  int entry_;  // Loaded a step ahead.
  bool saw_bad_page_ = false;
};

}  // namespace fmha::sparse
