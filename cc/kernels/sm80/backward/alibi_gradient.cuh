// The ALiBi slopes' gradient: a step's share of each query's `SlopeTerms`.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/common/score_mod/alibi.cuh"
#include "kernels/sm80/backward/config.cuh"

namespace fmha::sm80_backward {

template <class Config>
class SlopeSums {
 public:
  // Sums over the warp's keys. All threads must sync before `add_to`.
  template <class Step>
  FMHA_DEVICE SlopeSums(SharedStorage<Config>& shared, const Step& step,
                        Fragment<kChunkSide>& probs, Fragment<kChunkSide>& dlogits)
      : shared_(shared) {
    float of_slope[kSlots] = {}, of_logits[kSlots] = {}, distances[kSlots] = {};
    score_mod::Alibi::Backward<Config>::for_each_distance(
        step, [&](int row, int slot, float distance) {
          of_slope[slot] = fmaf(dlogits.at(row, slot), -distance, of_slope[slot]);
          of_logits[slot] += dlogits.at(row, slot);
          distances[slot] = fmaf(probs.at(row, slot), distance, distances[slot]);
        });
    add_up_keys(of_slope), add_up_keys(of_logits), add_up_keys(distances);
    SlopeTerms* const own = of_warp(warp_index()) + 2 * lane_index();
    __syncwarp();
    own[0] = {of_slope[0], of_logits[0], distances[0]};
    own[1] = {of_slope[1], of_logits[1], distances[1]};
  }

  FMHA_DEVICE void add_to(const BackwardProblem& problem, const BackwardTile& tile,
                          BackwardStep step) const {
    const int token = step.block * kChunkSide + threadIdx.x;
    if (threadIdx.x < kChunkSide && token < problem.forward.queries) {
      SlopeTerms sum = {};
#pragma unroll
      for (int warp = 0; warp < kWarpgroupWarps; ++warp) {
        const SlopeTerms& part = of_warp(warp)[threadIdx.x];
        sum.of_slope += part.of_slope, sum.of_logits += part.of_logits;
        sum.distance += part.distance;
      }
      SlopeTerms& total = problem.slope_terms[problem.forward.row_index(
          tile.batch, token, tile.first_head + step.head)];
      red_add_if(true, &total.of_slope, sum.of_slope);
      red_add_if(true, &total.of_logits, sum.of_logits);
      red_add_if(true, &total.distance, sum.distance);
    }
    __syncwarp();
  }

 private:
  static constexpr int kSlots = Fragment<kChunkSide>::kSlots;

  // Eight lanes have the same queries. Each exchange halves a lane's slots, until the first two
  // hold the queries 2 * lane and 2 * lane + 1.
  template <int kKept = kSlots / 2>
  static FMHA_DEVICE void add_up_keys(float (&slots)[kSlots]) {
    constexpr int kBit = 2 * kKept;
    const bool is_upper = lane_index() & kBit;
#pragma unroll
    for (int slot = 0; slot < kKept; ++slot) {
      const float low = slots[slot], high = slots[slot + kKept];
      slots[slot] =
          (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kBit);
    }
    if constexpr (kKept > 2) add_up_keys<kKept / 2>(slots);
  }

  // In the warp's own rows of a buffer that only a soft cap has used before.
  FMHA_DEVICE SlopeTerms* of_warp(int warp) const {
    static_assert(kWarpgroupWarps * kChunkSide * sizeof(SlopeTerms) <= sizeof(shared_.ds));
    return reinterpret_cast<SlopeTerms*>(shared_.ds.chunks[0][warp * kWarpRows]);
  }

  SharedStorage<Config>& shared_;
};

}  // namespace fmha::sm80_backward
