// The consumers of the Hopper backward kernel for head sizes over 256.
//
// A gradient's 64 rows fill two warpgroups. The leader also computes S and the softmax, and the
// follower dP. The follower's share of each step's gradient waits until the next step, where it
// keeps the tensor cores busy while the leader works out dS, or for dV P:
//
//   leader     | S(n) | P(n)  | dS(n)         | gradient(n) | S(n+1) |
//   follower   |      | dP(n) | gradient(n-1) |
#pragma once

#include "arch/ldmatrix.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/common/tile/stash.cuh"
#include "kernels/sm90/wide_backward/gemms.cuh"

namespace fmha::sm90_wide_backward {

template <class Config, Role kRole, Warpgroup kWarpgroup>
class Consumer {
 public:
  FMHA_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        first_row_(warp * kWarpRows),
        gemms_(params, shared, first_row_) {}

  FMHA_DEVICE void run() {
    Operand pending = {};
    gemms_.clear();
    shared_.for_each_step([&](const Step& step) FMHA_INLINE {
      if (any_lane(step.has_pairs)) {
        if constexpr (kWarpgroup == kLeader) {
          lead(step);
        } else {
          follow(step, pending);
        }
      }
      if (!any_lane(step.is_last)) return;
      gemms_.store(step);
      gemms_.clear();
      if constexpr (kWarpgroup == kLeader && Config::may_have(kBias)) {
        if (any_lane(step.tile.dbias_semaphore)) semaphore_arrive_warp(step.tile.dbias_semaphore);
      }
    });
  }

 private:
  using Own = Gemms<Config, kRole, kWarpgroup>;
  using Step = typename Own::Step;
  using Square = typename Own::Square;
  using Operand = typename Own::Operand;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr bool kHasDp = kRole != Role::kDv;
  // Without dP to compute first, the follower waits for its turn at this named barrier.
  static constexpr int kTurn = 0, kBothThreads = 2 * kWarpgroupThreads;

  // What `BackwardSoftmax` needs to know.
  struct Buffers {
    SharedStorage<Config>& shared;
    const Step& step;
    int first_row;

    FMHA_DEVICE int first_key_of_warp() const { return first_row; }
    FMHA_DEVICE const QBlockStats* stats() const { return &step.stats; }
    FMHA_DEVICE void wait_for_ds_buffer() const {}
    FMHA_DEVICE auto& ds_buffer() const { return shared.stash; }
  };

  FMHA_DEVICE void lead(const Step& step) {
    const auto layout = gemms_.layout();
    const bool is_first = any_lane(step.is_first), is_last = any_lane(step.is_last);
    Buffers buffers = {shared_, step, first_row_};
    BackwardMask<Config> mask;
    BackwardSoftmax<Config, Buffers> softmax({params_.problem, buffers, step.tile, step.place},
                                             any_lane(step.is_interior), mask);
    Square scores;
    gemms_.product(scores, step, [&] {
      if (!kHasDp && !is_first) NamedBarrier::arrive(kBothThreads, kTurn);
    });
    softmax.look_up(params_.scheduler);
    softmax.compute_probs(scores);
    softmax.draw_dropout();

    Operand left;
    if constexpr (kHasDp) {
      Square dp;
      take_dp(dp);
      softmax.compute_ds(dp, scores);
      left.round_from(dp);
    } else {
      left.round_from(scores);
      softmax.drop(left);
    }
    give(left);
    if (!kHasDp && is_last) NamedBarrier::arrive(kBothThreads, kTurn);
    if constexpr (kRole == Role::kDq) take(left);
    exchange_state_.advance();

    gemms_.skip(layout.of_dp);
    gemms_.skip(is_first ? 0 : layout.of_gradient[kFollower]);
    gemms_.accumulate(left);
    gemms_.skip(is_last ? layout.of_gradient[kFollower] : 0);
  }

  FMHA_DEVICE void follow(const Step& step, Operand& pending) {
    const auto layout = gemms_.layout();
    gemms_.skip(layout.of_qk);
    if constexpr (kHasDp) {
      Square dp;
      gemms_.product(dp, step, [] {});
      give_dp(dp);
    }
    if (!any_lane(step.is_first)) gemms_.accumulate(pending);
    gemms_.skip(layout.of_gradient[kLeader]);
    // Before P is taken, or the leader could arrive twice.
    if (!kHasDp) NamedBarrier::sync(kBothThreads, kTurn);
    take(pending);
    exchange_state_.advance();
    if (any_lane(step.is_last)) gemms_.accumulate(pending);
  }

  // A lane's dP goes to its counterpart, through the rows that their warp's dS will come back in.
  FMHA_DEVICE float4& dp_quad(int index) const {
    auto& row = shared_.exchange[index / 4].chunks[0][first_row_ + index % 4 * 4];
    return reinterpret_cast<float4*>(row)[opaque(lane_index())];
  }

  FMHA_DEVICE void give_dp(const Square& dp) {
    shared_.exchange_pipeline.acquire(exchange_state_);
    stash<kBlock / 8>(dp, [&](int index) -> float4& { return dp_quad(index); });
    __syncwarp();
    if (lane_index() == 0) shared_.dp_given.arrive();
    __syncwarp();
  }

  FMHA_DEVICE void take_dp(Square& dp) {
    shared_.dp_given.wait(exchange_state_.phase());
    unstash<kBlock / 8>(dp, [&](int index) -> float4& { return dp_quad(index); });
    __syncwarp();
  }

  FMHA_DEVICE void give(const Operand& left) {
    Barrier& full = shared_.exchange_pipeline.acquire(exchange_state_);
    const uint32_t lane = opaque(lane_index());
    const LanePlace place(shared_.exchange[0], first_row_ + lane % 16, lane / 16 * 8);
#pragma unroll
    for (int group = 0; group < kBlock / 16; ++group) {
      const uint32_t* const words = left.words + 4 * group;
      stmatrix(place.plus(0, 16 * group), {words[0], words[1], words[2], words[3]});
    }
    __syncwarp();
    if (lane_index() == 0) full.arrive();
    __syncwarp();
  }

  // For dQ, it comes transposed, with queries as rows.
  FMHA_DEVICE void take(Operand& left) {
    constexpr bool kTransposes = kRole == Role::kDq;
    shared_.exchange_pipeline.wait(exchange_state_);
    const uint32_t lane = opaque(lane_index());
    const LanePlace place(shared_.exchange[0],
                          kTransposes ? lane / 16 * 8 + lane % 8 : first_row_ + lane % 16,
                          kTransposes ? first_row_ + (lane & 8) : lane / 16 * 8);
#pragma unroll
    for (int group = 0; group < kBlock / 16; ++group) {
      uint32_t words[4];
      ldmatrix<kTransposes>(words,
                            kTransposes ? place.plus(16 * group, 0) : place.plus(0, 16 * group));
#pragma unroll
      for (int word = 0; word < 4; ++word) left.words[4 * group + word] = words[word];
    }
    __syncwarp();
    shared_.exchange_pipeline.release(exchange_state_);
    __syncwarp();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const int first_row_;
  Own gemms_;
  PipelineState<1> exchange_state_;
};

}  // namespace fmha::sm90_wide_backward
