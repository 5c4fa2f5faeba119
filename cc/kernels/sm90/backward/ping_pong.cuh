// A tile's steps under `WgSchedule::kPingPong`. In its turn a warpgroup issues five GEMMs back to
// back, and its softmax runs under the other's turn:
//
//   warpgroup 1   | dQ(i-1) dV(i) dK(i) S(i+1) dP(i+1) | softmax(i+1)                     |
//   warpgroup 0   | softmax(i)                         | dQ(i) dV(i) dK(i) S(i+1) dP(i+1) |
//
// A GEMM with both operands in shared memory takes all its bandwidth, and other accesses then wait
// for hundreds of cycles. So those go under dV and dK, and the turns, which are named barriers,
// also guard the two buffers of dS: a warpgroup has written its dS when it waits for its turn, and
// has made its dQ when it passes the turn on.
#pragma once

#include "kernels/sm90/backward/step.cuh"

namespace fmha::sm90_backward {

template <class Config>
class PingPongSteps {
 public:
  using Dk = Fragment<Config::kHeadSize>;
  using Dv = Fragment<Config::kValueSize>;
  static_assert(Config::kChunks == kConsumerWGs && Config::kDoutStages == Config::kQueryStages);

  FMHA_DEVICE PingPongSteps(const BackwardTileScheduler& scheduler, Step<Config>& step,
                            const PingPong<kConsumerWGs>& ping_pong, int warpgroup, Dk& dk, Dv& dv)
      : scheduler_(scheduler),
        step_(step),
        ping_pong_(ping_pong),
        warpgroup_(warpgroup),
        dk_(dk),
        dv_(dv) {
    step.move_values_to_regs(values_);
  }

  // `advance` goes to the tile's next step, if it has one.
  template <class MakeSoftmax, class Advance, class ReleaseValues, class ReleaseKeys>
  FMHA_DEVICE void run(MakeSoftmax make_softmax, Advance advance, ReleaseValues release_values,
                       ReleaseKeys release_keys) {
    step_.wait_for_operands();
    auto first = make_softmax();
    const auto first_shifts = first.load_shifts();
    ping_pong_.sync();
    run_scores(first, first_shifts, [] {});

    // Warpgroup 1 has no dQ to make yet. Making one in vain costs less than a copy of the loop.
    bool has_chunk = warpgroup_ == 0;
#pragma unroll 1
    for (; advance(); has_chunk = true) {
      const int used_stage = step_.query_stage();
      issue_gradients(has_chunk, [&] { step_.wait_for_next_operands(); });
      step_.advance();
      auto softmax = make_softmax();
      const auto shifts = softmax.load_shifts();
      wait_for_gradients();
      run_scores(softmax, shifts, [&] { step_.release_operands(used_stage); });
    }
    release_values();

    issue_gradients(has_chunk, [] {});
    if (warpgroup_ == 1) ping_pong_.arrive();
    wait_for_gradients();
    step_.release_operands(step_.query_stage());
    step_.advance();
    finish_dq(release_keys);
  }

 private:
  using StepScores = typename Step<Config>::StepScores;
  using PackedScores = typename Step<Config>::PackedScores;
  using Chunk = typename Step<Config>::Chunk;

  template <class Meanwhile>
  FMHA_DEVICE void issue_gradients(bool has_chunk, Meanwhile meanwhile) {
    Chunk chunk;
    step_.wait_for_chunk_buffer(warpgroup_);
    ping_pong_.sync();
    step_.issue_dq(chunk, warpgroup_);
    step_.issue_dv(dv_, probs_);
    meanwhile();
    wgmma::wait<1>(chunk.values);
    step_.write_chunk(chunk, warpgroup_);
    step_.issue_dk(dk_, ds_);
    step_.hand_over_chunk(warpgroup_, has_chunk);
    step_.move_dq_step(has_chunk);
  }

  FMHA_DEVICE void wait_for_gradients() {
    wgmma::wait<0>(dv_.values, dk_.values, probs_.words, ds_.words);
  }

  template <class Softmax, class Meanwhile>
  FMHA_DEVICE void run_scores(Softmax& softmax, const typename Softmax::Shifts& shifts,
                              Meanwhile meanwhile) {
    StepScores scores, dp;
    step_.issue_ready_qk(scores);
    meanwhile();
    step_.issue_ready_dp(dp, values_);
    ping_pong_.arrive();
    // No warp may overwrite the dS that another's dQ still reads.
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kConsumerWGs + warpgroup_);
    softmax.look_up(scheduler_);
    softmax.draw_dropout();
    wgmma::wait<1>(scores.values);
    softmax.compute_probs(scores, &shifts);
    wgmma::wait<0>(dp.values);
    softmax.compute_ds(dp, scores);
    ds_.round_from(dp);
    probs_.round_from(scores);
    softmax.drop(probs_);
    wgmma::fence_operands(probs_.words), wgmma::fence_operands(ds_.words);
    step_.write_ds(ds_);
    __syncwarp();
  }

  // Warpgroup 0 makes the last chunk for the other, which so finishes first and starts the next
  // tile.
  template <class ReleaseKeys>
  FMHA_DEVICE void finish_dq(ReleaseKeys release_keys) {
    if (any_lane(warpgroup_ == 0)) {
      Chunk chunk;
      step_.move_dq_step(-1);
      step_.issue_dq(chunk, 1);
      wgmma::wait<0>(chunk.values);
      release_keys();
      // This is 1, as the producer comes first. From a constant, the address would hold a register
      // through the loop. The turn follows, or warpgroup 1 could get two phases of the buffer
      // ahead.
      step_.stage_dq(chunk, opaque(threadIdx.x) / kWarpgroupThreads);
      ping_pong_.arrive();
    } else {
      release_keys();
    }
    step_.move_dq_step(1);
  }

  const BackwardTileScheduler& scheduler_;
  Step<Config>& step_;
  const PingPong<kConsumerWGs>& ping_pong_;
  const int warpgroup_;
  Dk& dk_;
  Dv& dv_;
  PackedScores probs_, ds_;
  typename Step<Config>::ValuesInRegs values_;
};

}  // namespace fmha::sm90_backward
