// The consumer of the FP8 and INT8 Hopper forward kernels: one warpgroup and its tile of 64 rows.
//
// Unlike the 16-bit one it issues PV before QK, so that O can be flushed while QK runs.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/mainloop.cuh"
#include "kernels/sm90/forward/scores_8bit.cuh"
#include "kernels/sm90/forward/two_level_accumulator.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Consumer8Bit {
 public:
  FMHA_DEVICE Consumer8Bit(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem), mainloop_(problem, shared, warp), out_(problem, shared) {}

  // All blocks that need the general softmax share one copy of it, which is long.
  FMHA_DEVICE void run() {
    if (!mainloop_.wait_for_tile()) return;
    Block block;
    issue_first_qk(block);
    start_tile(block, [] {});
    do {
      general_softmax(block);
    } while (find_general_block(block));
  }

 private:
  using Tile = typename Config::Tile;
  using Softmax = ScaledSoftmax<Config>;
  using Scores = Scores8Bit<Config>;
  using Slice = typename TwoLevelAccumulator<Config>::Slice;
  static constexpr int kKeys = Config::kBlockN;

  // `linear_exp2` may drop 2^-7 of each entry of P. So it only follows a block whose rows sum to
  // far more than all of that, and a long, low tail of keys gets the exact exponential.
  static constexpr float kMinSumBeforeLinear = kKeys / 2;

  struct Block {
    Scores scores;
    float factor;  // The fast path's, times the scores' unit.
  };

  // Runs on, across tiles, to a block that the fast path cannot take. Returns false if none is
  // left.
  FMHA_DEVICE bool find_general_block(Block& block) {
    while (true) {
#pragma unroll 1
      while (mainloop_.block() > 0) {
        if (!try_fast_blocks(block)) return true;
      }
      const Tile& finished = mainloop_.tile();
      if (finished.ends_its_rows()) mainloop_.release_queries();
      if (!mainloop_.wait_for_tile()) return finish_tile(finished), false;
      if (!mainloop_.continues_rows()) return switch_tile(finished, block), true;
      mainloop_.continue_rows();
    }
  }

  // Runs at least one block. Returns false if the last still needs its softmax.
  FMHA_DEVICE bool try_fast_blocks(Block& block) {
    const auto fast_path = Softmax::fast_path(place());
    const int first = mainloop_.block() - 1;
    const bool is_open = any_lane(fast_path.blocks.contains(first));
    // Each lane loads the keys' scale for one block, so that the loop waits for no load.
    const int own_block = first - (first - lane_index() & kWarpSize - 1);
    const float factors = fast_path.factor_at(problem_, own_block);
    const int last_loaded = fast_path.first_scale < 0 ? 0 : first - (kWarpSize - 1);
    const int last = __shfl_sync(kAllLanes, max(fast_path.blocks.begin, last_loaded), 0);

    Slice slice;
    out_.fetch(slice);
    mainloop_.wait_for_values();
    const auto issue_and_flush = [&] {
      mainloop_.advance();
      issue_pv_and_qk(block);
      block.factor = __shfl_sync(kAllLanes, factors, mainloop_.block()) * Scores::kUnit;
      // The next PV's values are awaited under the GEMMs, as early as they are likely to be there.
      if constexpr (Config::kPvStages > 2) mainloop_.wait_for_next_values();
      wait_pv<1>();
      out_.finish_block(slice);
      if constexpr (Config::kPvStages == 2) mainloop_.wait_for_values();
    };
    if (!is_open) return issue_and_flush(), mainloop_.template wait_qk<0>(block.scores), false;

#pragma unroll 1
    while (true) {
      issue_and_flush();
      out_.fetch(slice);
      RowFactors to_exponents = softmax_.to_exponents(block.factor);
      wgmma::fence_operands(to_exponents.of_row);
      // One vote serves for both ways out of the loop.
      const bool is_last = mainloop_.block() <= last;
      if constexpr (Config::kHasLinearExp) {
        const float last_sum = fminf(mainloop_.prob_sum(0), mainloop_.prob_sum(1));
        lacks_sums_ = problem_.approximates_exp && !any_lane(last_sum < kMinSumBeforeLinear) &&
                      softmax_.suits_linear_exp2(to_exponents, Scores::kMaxLinearFactor);
        if (lacks_sums_) {
          mainloop_.template wait_qk<0>(block.scores);
          const bool fails =
              block.scores.linear_probs(to_exponents.of_row, softmax_.shifts(), probs_);
          wgmma::fence_operands(probs_.words);
          if (__builtin_expect(any_lane(fails | is_last), false)) return !any_lane(fails);
          continue;
        }
      }
      mainloop_.template wait_qk<0>(block.scores);
      Fragment<kKeys> scores = block.scores.as_floats();
      const auto attempt = softmax_.attempt(to_exponents, scores, probs_);
      wgmma::fence_operands(probs_.words);
      if (__builtin_expect(any_lane(attempt.fails | is_last), false)) {
        if (any_lane(attempt.fails)) return false;
        return softmax_.accept(attempt), true;
      }
      softmax_.accept(attempt);
    }
  }

  FMHA_DEVICE void general_softmax(Block& block) {
    // Integers are converted again, since there is no room to keep the floats through an attempt.
    if constexpr (Scores::kAreIntegers) wgmma::fence_operands(block.scores.values);
    Fragment<kKeys> scores = block.scores.as_floats();
    softmax_.template find_logits<true>(place(), scores, block.factor);
    softmax_.online_softmax(place(), scores, out_, probs_);
    lacks_sums_ = false;
  }

  // After the issue of the tile's first QK. Its scales load during `meanwhile`.
  template <class Meanwhile>
  FMHA_DEVICE void start_tile(Block& block, Meanwhile meanwhile) {
    const auto scales = Softmax::load_scales(place());
    const float factor = Softmax::fast_path(place()).factor_at(problem_, mainloop_.block());
    mainloop_.template wait_qk<0>(block.scores);
    meanwhile();
    block.factor = factor * Scores::kUnit;
    softmax_.start_tile(place(), scales);
    out_.start_tile();
  }

  FMHA_DEVICE void switch_tile(const Tile& finished, Block& block) {
    mainloop_.start_new_rows();
    if constexpr (Config::kValueSize > 128) {  // Its epilogue needs the registers of S.
      finish_tile(finished);
      issue_first_qk(block);
      start_tile(block, [] {});
    } else {
      mainloop_.wait_for_queries();
      mainloop_.wait_for_values();
      issue_pv_and_qk(block);
      start_tile(block, [&] { store(finished); });
    }
  }

  FMHA_DEVICE void finish_tile(const Tile& finished) {
    mainloop_.wait_for_values();
    mainloop_.ping_pong_sync();
    mainloop_.issue_pv(out_.recent, probs_, out_.is_started());
    mainloop_.ping_pong_arrive();
    store(finished);
  }

  FMHA_DEVICE void issue_first_qk(Block& block) {
    mainloop_.wait_for_queries();
    mainloop_.wait_for_keys();
    mainloop_.ping_pong_sync();
    mainloop_.issue_qk(block.scores);
    mainloop_.ping_pong_arrive();
  }

  // The values must be there.
  FMHA_DEVICE void issue_pv_and_qk(Block& block) {
    mainloop_.ping_pong_sync();
    mainloop_.issue_pv(out_.recent, probs_, out_.is_started());
    mainloop_.wait_for_keys();
    mainloop_.issue_qk(block.scores);
    mainloop_.ping_pong_arrive();
  }

  template <int kRunning>
  FMHA_DEVICE void wait_pv() {
    mainloop_.template wait_pv<kRunning>(out_.recent, probs_);
    if constexpr (Config::kHasLinearExp) {
      if (lacks_sums_) softmax_.add_row_sums(mainloop_.prob_sum(0), mainloop_.prob_sum(1));
    }
  }

  FMHA_DEVICE void store(const Tile& tile) {
    wait_pv<0>();
    const RowSummary summary = softmax_.summarize(problem_, tile);
    out_.finish_tile();
    store_output<Config>(problem_, tile, mainloop_.warp_rows(), summary, out_.recent);
  }

  FMHA_DEVICE typename Softmax::Place place() const {
    const Tile& tile = mainloop_.tile();
    return {{problem_, tile, mainloop_.warp_rows()},
            mainloop_.block(),
            tile.interior[mainloop_.wg_tile()]};
  }

  const ForwardProblem& problem_;
  Mainloop<Config> mainloop_;
  Fp8Fragment<kKeys> probs_;
  bool lacks_sums_;  // Whether the row sums of `probs_` are left to the PV GEMM.
  TwoLevelAccumulator<Config> out_;
  Softmax softmax_;
};

}  // namespace fmha::sm90_forward
