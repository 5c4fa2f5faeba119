// The consumer mainloop of the Hopper backward kernel: a step's order under each `WgSchedule`.
#pragma once

#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/sm90/backward/params.h"
#include "kernels/sm90/backward/ping_pong.cuh"

namespace fmha::sm90_backward {

template <class Config, Role kRole>
class Mainloop {
 public:
  FMHA_DEVICE Mainloop(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / kWarpgroupWarps),
        ping_pong_(warpgroup_ ^ 1),
        step_(shared, kRole == Role::kBoth ? warpgroup_ * 64 : 0, warp % kWarpgroupWarps) {}

  FMHA_DEVICE void run() {
    shared_.for_each_tile([&](const Tile& tile, PipelineState<1> key_state) FMHA_INLINE {
      if (agreed(tile.starts_its_keys())) {
        shared_.key_pipeline.wait(key_state);
        shared_.value_pipeline.wait(key_state);
        if (params_.problem.confines_nan() && any_lane(!tile.blocks.empty())) saturate_own_rows();
        dk_ = {}, dv_ = {};
      }
      if (!tile.blocks.empty()) run_steps(tile, key_state);
      if (!agreed(tile.ends_its_keys())) return __syncwarp();
      if (!kIsPingPong || tile.blocks.empty()) {
        shared_.key_pipeline.release(key_state);
        shared_.value_pipeline.release(key_state);
      }
      store(tile);
      if constexpr (Config::may_have(kBias)) {
        if (any_lane(tile.dbias_semaphore)) semaphore_arrive_warp(tile.dbias_semaphore);
      }
      __syncwarp();
    });
  }

 private:
  using Tile = typename Config::Tile;
  using Softmax = BackwardSoftmax<Config, Step<Config>>;
  using StepScores = typename Step<Config>::StepScores;
  using PackedScores = typename Step<Config>::PackedScores;
  using Chunk = typename Step<Config>::Chunk;

  static constexpr bool kIsPingPong = Config::kWgSchedule == WgSchedule::kPingPong;

  // A role's two chunks of dQ share a buffer. Where registers allow, the second waits in them until
  // the middle of the next step, when the first has long been copied.
  struct SecondChunk {
    Chunk chunk;
    bool is_held;
  };
  static constexpr bool kHasSecondChunk =
      kRole == Role::kDv || (kRole == Role::kDk && Config::kChunks > 1 + kConsumerWGs);
  static constexpr bool kHoldsSecondChunk = kHasSecondChunk && !Config::kHasBlockRuns;

  // Tells the compiler that all lanes have read the same.
  static FMHA_DEVICE bool agreed(bool flag) {
    return Config::kHasBlockRuns ? any_lane(flag) : flag;
  }

  // Other warps read these keys only for dQ, which waits for this warp's dS.
  FMHA_DEVICE void saturate_own_rows() {
    using Element = typename Config::Element;
    const int first = step_.first_key_of_warp();
    bool wrote = false;
    if constexpr (kRole != Role::kDk) wrote |= saturate_rows<Element>(shared_.keys, first);
    if constexpr (kRole != Role::kDv) wrote |= saturate_rows<Element>(shared_.values, first);
    if (wrote) fence_proxy_async();
    __syncwarp();
  }

  FMHA_DEVICE void run_steps(const Tile& tile, PipelineState<1> key_state) {
    const Range blocks = tile.blocks, interior = tile.interior;
    BackwardStep step = tile.first_step();
    BackwardMask<Config> mask;
    const auto softmax = [&] {
      if constexpr (Config::kHasBlockLists) {
        const ListedBlock listed = step_.listed_block();
        return Softmax({params_.problem, step_, tile, {listed.block, step.head}},
                       agreed(listed.bits_row == ListedBlock::kInterior), mask);
      }
      return Softmax({params_.problem, step_, tile, step}, agreed(interior.contains(step.block)),
                     mask);
    };
    if constexpr (kIsPingPong) {
      PingPongSteps<Config>(params_.scheduler, step_, ping_pong_, warpgroup_, dk_, dv_)
          .run(
              softmax, [&] { return params_.scheduler.advance(step, blocks); },
              [&] { shared_.value_pipeline.release(key_state); },
              [&] { shared_.key_pipeline.release(key_state); });
    } else if constexpr (Config::kWgSchedule == WgSchedule::kStaggered) {
      staggered_step<false>(softmax);
#pragma unroll 1
      while (params_.scheduler.advance(step, blocks)) staggered_step<true>(softmax);
      step_.wait_for_ds();
      run_chunk(warpgroup_);
      step_.finish_chunks();
    } else {
      SecondChunk held = {};
#pragma unroll 1
      do {
        SecondChunk unheld;  // It takes no registers between steps.
        SecondChunk& second = kHoldsSecondChunk ? held : unheld;
        if constexpr (kRole == Role::kBoth) lean_step(softmax());
        if constexpr (kRole == Role::kDv) step_for_dv(softmax(), second);
        if constexpr (kRole == Role::kDk) step_for_dk(softmax(), second);
        step_.advance();
      } while (params_.scheduler.advance(step, blocks));
      stage_if_held(held);
    }
  }

  FMHA_DEVICE void run_chunk(int index) {
    Chunk chunk;
    step_.issue_dq(chunk, index);
    wgmma::wait<0>(chunk.values);
    step_.stage_dq(chunk, index);
  }

  // For kernels that are too short of registers to compute dP under the exponentials.
  FMHA_DEVICE void compute_dlogits_after_probs(Softmax& softmax, StepScores& probs,
                                               StepScores& dp) {
    step_.stash_probs(probs, warpgroup_);
    step_.issue_dp(dp);
    wgmma::wait<0>(dp.values);
    softmax.subtract_delta(dp);
    step_.unstash_probs(probs, warpgroup_);
    softmax.multiply(dp, probs);
  }

  // dQ is that of the step before, so neither warpgroup waits for the other's dS of this one, and
  // one's softmax can run under the other's GEMMs.
  template <bool kHasChunk, class MakeSoftmax>
  FMHA_DEVICE void staggered_step(MakeSoftmax make_softmax) {
    static_assert(Config::kChunks == kConsumerWGs);
    StepScores scores, dp;
    PackedScores probs, ds;
    Chunk chunk;
    // A listed block is known only once its queries have come.
    if constexpr (Config::kHasBlockLists) {
      step_.issue_qk(scores);
      if constexpr (!Config::may_have(kScoreMods)) step_.issue_dp(dp);
    }
    Softmax softmax = make_softmax();
    if constexpr (!Config::kHasBlockLists) step_.issue_qk(scores);
    softmax.look_up(params_.scheduler);
    if constexpr (Config::may_have(kScoreMods)) {
      // The options need registers, so the next GEMM starts later.
      softmax.draw_dropout();
      wgmma::wait<0>(scores.values);
      softmax.compute_probs(scores);
      compute_dlogits_after_probs(softmax, scores, dp);
      probs.round_from(scores);
      wgmma::fence_operands(probs.words);
      softmax.differentiate_score_mod(dp);
      ds.round_from(dp);
      softmax.drop(probs);
    } else {
      if constexpr (!Config::kHasBlockLists) step_.issue_dp(dp);
      softmax.draw_dropout();
      wgmma::wait<1>(scores.values);
      softmax.compute_probs(scores);
      wgmma::wait<0>(dp.values);
      softmax.compute_ds(dp, scores);
      ds.round_from(dp);
      probs.round_from(scores);
      softmax.drop(probs);
    }
    wgmma::fence_operands(probs.words), wgmma::fence_operands(ds.words);
    step_.share_ds(ds);

    if constexpr (kHasChunk) {
      step_.wait_for_ds();
      step_.issue_dq(chunk, warpgroup_);
    }
    step_.issue_dv(dv_, probs);
    step_.issue_dk(dk_, ds);
    if constexpr (kHasChunk) {
      wgmma::wait<2>(chunk.values);
      step_.stage_dq(chunk, warpgroup_);
      step_.finish_chunks();
    }
    wgmma::wait<0>(dv_.values, dk_.values, probs.words, ds.words);
    step_.release_dout();
    step_.release_queries();
    __syncwarp();
    step_.advance();
  }

  FMHA_DEVICE void lean_step(Softmax softmax) {
    StepScores scores, dp;
    PackedScores probs, ds;
    step_.issue_qk(scores);
    wgmma::wait<0>(scores.values);
    softmax.compute_probs(scores);
    compute_dlogits_after_probs(softmax, scores, dp);
    probs.round_from(scores);
    ds.round_from(dp);
    wgmma::fence_operands(probs.words), wgmma::fence_operands(ds.words);
    // The dV GEMM runs while the other warpgroup's dS is awaited.
    step_.issue_dv(dv_, probs);
    step_.share_ds(ds);
    step_.wait_for_ds();
    wgmma::wait<0>(dv_.values, probs.words);

    Chunk chunk;
    step_.issue_dq(chunk, warpgroup_);
    step_.issue_dk(dk_, ds);
    step_.release_dout();
    wgmma::wait<1>(chunk.values);
    step_.stage_dq(chunk, warpgroup_);
    wgmma::wait<0>(dk_.values, ds.words);
    step_.release_queries();

    static_assert(Config::kChunks == kConsumerWGs + 1);
    // With a constant index, this chunk's address would take a register of its own.
    if (any_lane(warpgroup_ == 0)) run_chunk(kConsumerWGs + warpgroup_);
    step_.finish_chunks();
  }

  FMHA_DEVICE void stage_second(Chunk& chunk) {
    step_.stage_dq(chunk, kConsumerWGs + (kRole == Role::kDk));
    step_.finish_chunks();
  }

  FMHA_DEVICE void stage_or_hold(SecondChunk& second) {
    if constexpr (kHoldsSecondChunk) {
      second.is_held = true;
    } else {
      stage_second(second.chunk);
    }
  }

  FMHA_DEVICE void stage_if_held(SecondChunk& second) {
    if (kHoldsSecondChunk && second.is_held) stage_second(second.chunk);
  }

  // The two roles settle one GEMM apart, so each one's softmax work runs under the other's GEMM.
  FMHA_DEVICE void step_for_dv(Softmax softmax, SecondChunk& second) {
    StepScores scores;
    PackedScores probs;
    step_.issue_qk(scores);
    softmax.look_up(params_.scheduler);
    softmax.draw_dropout();
    wgmma::wait<0>(scores.values);
    // A nonlinear function's derivative needs the scores, so the other role then makes P again.
    if constexpr (Config::kHasNonlinearFunction) step_.give_probs(scores);
    softmax.compute_probs(scores);
    if constexpr (!Config::kHasNonlinearFunction) step_.give_probs(scores);
    probs.round_from(scores);
    softmax.drop(probs);
    step_.wait_for_dout();
    step_.issue_dv(dv_, probs);
    step_.release_queries();
    stage_if_held(second);
    wgmma::wait<0>(dv_.values, probs.words);
    step_.release_dout();

    Chunk first;
    step_.wait_for_ds();
    step_.issue_dq(first, 0);
    step_.issue_dq(second.chunk, kConsumerWGs);
    wgmma::wait<1>(first.values);
    step_.stage_dq(first, 0);
    wgmma::wait<0>(second.chunk.values);
    stage_or_hold(second);
  }

  FMHA_DEVICE void step_for_dk(Softmax softmax, SecondChunk& second) {
    StepScores probs, dp;
    PackedScores ds;
    step_.issue_dp(dp);
    step_.wait_for_queries();
    softmax.draw_dropout();
    wgmma::wait<0>(dp.values);
    step_.release_dout();
    stage_if_held(second);
    step_.take_probs(probs);
    if constexpr (Config::kHasNonlinearFunction) {
      softmax.look_up(params_.scheduler);
      softmax.compute_probs(probs);
    }
    softmax.compute_ds(dp, probs);
    ds.round_from(dp);
    step_.share_ds(ds);

    // The dK GEMM runs while the first dQ chunk is staged.
    Chunk first;
    step_.wait_for_ds();
    step_.issue_dq(first, 1);
    step_.issue_dk(dk_, ds);
    wgmma::wait<1>(first.values);
    step_.stage_dq(first, 1);
    if constexpr (kHasSecondChunk) step_.issue_dq(second.chunk, 1 + kConsumerWGs);
    wgmma::wait<kHasSecondChunk>(dk_.values, ds.words);
    step_.release_queries();
    if constexpr (kHasSecondChunk) {
      wgmma::wait<0>(second.chunk.values);
      stage_or_hold(second);
    } else {
      step_.finish_chunks();
    }
  }

  FMHA_DEVICE void store(const Tile& tile) {
    const DkvEpilogue<Config, true> results = {params_.problem, tile, step_.first_key_of_warp()};
    results.in_split_order(kRole, [&] {
      if constexpr (kRole != Role::kDk) results.store_dv(dv_);
      if constexpr (kRole != Role::kDv) results.store_dk(dk_);
    });
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const int warpgroup_;
  // Warpgroup 1 goes first, so that a step's chunks are staged in order.
  const PingPong<kIsPingPong ? kConsumerWGs : 1> ping_pong_;
  Step<Config> step_;
  Fragment<Config::kHeadSize> dk_;
  Fragment<Config::kValueSize> dv_;
};

}  // namespace fmha::sm90_backward
