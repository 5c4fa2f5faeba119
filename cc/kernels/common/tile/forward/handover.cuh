// For an O that fills two warpgroups: the hand-over of P, and a factor for each row, from one
// warpgroup to the other. Each lane gets what its counterpart held, so P stays laid out as a GEMM
// takes it from registers.
#pragma once

#include "arch/pipeline.cuh"
#include "core/scheduler/pack_gqa.h"
#include "kernels/common/tile/softmax.cuh"

namespace fmha {

// Whole warps call these. Each `send` follows an `acquire`, and like `receive` advances the
// pipeline state. The factors that come with P rescale the output so far.
template <class Element, int kKeys>
class Handover {
 public:
  using Probs = PackedFragment<Element, kKeys>;

  FMHA_DEVICE void initialize() { pipeline_.initialize(kWarpgroupWarps, kWarpgroupWarps); }

  // Waits until the last has been received.
  FMHA_DEVICE void acquire(PipelineState<1> state) { pipeline_.acquire(state); }

  FMHA_DEVICE void send(PipelineState<1>& state, int first_row, const float (&factors)[kLaneRows],
                        const Probs& probs) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t* const words = probs.words + 4 * chunk;
      probs_[chunk][threadIdx.x % kWarpgroupThreads] = {words[0], words[1], words[2], words[3]};
    }
    if (quad_lane() == 0) factors_of(first_row) = {factors[0], factors[1]};
    publish(state);
  }

  FMHA_DEVICE void receive(PipelineState<1>& state, int first_row, float (&factors)[kLaneRows],
                           Probs& probs) {
    pipeline_.wait(state);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 four = probs_[chunk][threadIdx.x % kWarpgroupThreads];
      uint32_t* const words = probs.words + 4 * chunk;
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
    const float2 both = factors_of(first_row);
    factors[0] = both.x, factors[1] = both.y;
    __syncwarp();
    pipeline_.release(state);
    __syncwarp();
    state.advance();
  }

  // These two end a tile.

  FMHA_DEVICE void send(PipelineState<1>& state, const RowSummary& summary) {
    own_summary() = summary;
    publish(state);
  }

  FMHA_DEVICE RowSummary receive(PipelineState<1>& state) {
    pipeline_.wait(state);
    const RowSummary summary = own_summary();
    __syncwarp();
    pipeline_.release(state);
    __syncwarp();
    state.advance();
    return summary;
  }

 private:
  FMHA_DEVICE void publish(PipelineState<1>& state) {
    __syncwarp();
    if (lane_index() == 0) pipeline_.full(state).arrive();
    __syncwarp();
    state.advance();
  }

  FMHA_DEVICE RowSummary& own_summary() {
    static_assert(sizeof(RowSummary) == sizeof(uint4));
    return reinterpret_cast<RowSummary&>(probs_[0][threadIdx.x % kWarpgroupThreads]);
  }

  static constexpr int kChunks = sizeof(Probs) / sizeof(uint4);

  FMHA_DEVICE float2& factors_of(int first_row) {
    return factors_[first_row / kLaneRows + row_in_warp(0)];
  }

  uint4 probs_[kChunks][kWarpgroupThreads];
  float2 factors_[kWgTileRows / kLaneRows];
  Pipeline<1> pipeline_;
};

}  // namespace fmha
