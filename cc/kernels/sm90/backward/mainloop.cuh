// The computing side of the Hopper backward kernel: the order of a step's parts under each plan.
#pragma once

#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/sm90/backward/params.h"
#include "kernels/sm90/backward/step.cuh"

namespace fmha::sm90_backward {

template <class Config, Role kRole>
class Consumer {
 public:
  FMHA_DEVICE Consumer(const Parameters& parameters, SharedMemory<Config>& shared, int warp)
      : parameters_(parameters),
        shared_(shared),
        warpgroup_(warp / kWarpgroupWarps),
        step_(shared, kRole == Role::kBoth ? warpgroup_ * 64 : 0, warp % kWarpgroupWarps) {}

  FMHA_DEVICE void run() {
    shared_.for_each_tile([&](const Tile& tile, Cursor<1> key_cursor) {
      if (agreed(tile.starts_its_keys())) {
        shared_.key_pipeline.wait(key_cursor);
        shared_.value_pipeline.wait(key_cursor);
        if (parameters_.problem.confines_nan() && any_lane(!tile.blocks.empty()))
          saturate_own_rows();
        key_gradient_ = {}, value_gradient_ = {};
      }
      if (!tile.blocks.empty()) run_steps(tile);
      if (!agreed(tile.ends_its_keys())) return __syncwarp();
      shared_.key_pipeline.release(key_cursor);
      shared_.value_pipeline.release(key_cursor);
      store(tile);
      if constexpr (may_have(Scores::kBias, Config::kScores)) {
        if (any_lane(tile.bias_turns)) count_warp_after_writes(tile.bias_turns);
      }
      __syncwarp();
    });
  }

 private:
  using Tile = typename Config::Tile;
  using StepPairs = Pairs<Config, Step<Config>>;
  using StepScores = typename Step<Config>::StepScores;
  using PackedScores = typename Step<Config>::PackedScores;
  using Chunk = typename Step<Config>::Chunk;

  // Tells the compiler that all lanes have read the same.
  static FMHA_DEVICE bool agreed(bool flag) {
    return Config::kHasStretches ? any_lane(flag) : flag;
  }

  // Other warps read these keys only for the query gradient, which waits for this warp's scores.
  FMHA_DEVICE void saturate_own_rows() {
    using Element = typename Config::Element;
    const int first = step_.first_key_of_warp();
    bool wrote = false;
    if constexpr (kRole != Role::kKeys) wrote |= saturate_rows<Element>(shared_.keys, first);
    if constexpr (kRole != Role::kValues) wrote |= saturate_rows<Element>(shared_.values, first);
    if (wrote) fence_for_async_units();
    __syncwarp();
  }

  FMHA_DEVICE void run_steps(const Tile& tile) {
    const Range blocks = tile.blocks, interior = tile.interior;
    BackwardStep step = tile.first_step();
    VisibleKeys<Config::kBands> visible = {};
    const auto pairs = [&] {
      return StepPairs(parameters_.problem, step_, tile, step,
                       agreed(interior.contains(step.block)), visible);
    };
    if constexpr (Config::kPlan == Plan::kStaggered) {
      staggered_step<false>(pairs());
#pragma unroll 1
      while (parameters_.schedule.advance(step, blocks)) staggered_step<true>(pairs());
      step_.wait_for_score_gradients();
      run_chunk(warpgroup_);
      step_.finish_chunks();
    } else {
#pragma unroll 1
      do {
        if constexpr (kRole == Role::kBoth) lean_step(pairs());
        if constexpr (kRole == Role::kValues) step_for_values(pairs());
        if constexpr (kRole == Role::kKeys) step_for_keys(pairs());
        step_.advance();
      } while (parameters_.schedule.advance(step, blocks));
    }
  }

  FMHA_DEVICE void run_chunk(int index) {
    Chunk chunk;
    step_.issue_query_gradient(chunk, index);
    wgmma::wait<0>(chunk.values);
    step_.stage_query_gradient(chunk, index);
  }

  // For kernels that are too short of registers to compute dP under the exponentials.
  FMHA_DEVICE void find_logit_gradients(StepPairs& pairs, StepScores& weights,
                                        StepScores& gradients) {
    step_.stash_weights(weights, warpgroup_);
    step_.issue_weight_gradients(gradients);
    wgmma::wait<0>(gradients.values);
    pairs.subtract_delta(gradients);
    step_.unstash_weights(weights, warpgroup_);
    pairs.multiply(gradients, weights);
  }

  // The query gradient is that of the step before, so neither warpgroup waits for the other's share
  // of this one, and one's arithmetic can run under the other's products.
  template <bool kHasChunk>
  FMHA_DEVICE void staggered_step(StepPairs pairs) {
    static_assert(Config::kChunks == kConsumers);
    StepScores scores, gradients;
    PackedScores weights, score_gradients;
    Chunk chunk;
    step_.issue_scores(scores);
    pairs.look_up(parameters_.schedule);
    if constexpr (Config::kScores == Scores::kGeneral) {
      // The options need registers, so the next product starts later.
      pairs.draw_dropout();
      wgmma::wait<0>(scores.values);
      pairs.change(scores);
      pairs.weigh(scores);
      find_logit_gradients(pairs, scores, gradients);
      weights.round_from(scores);
      wgmma::pin(weights.words);
      pairs.through_changes(gradients);
      score_gradients.round_from(gradients);
      pairs.drop(weights);
    } else {
      step_.issue_weight_gradients(gradients);
      pairs.draw_dropout();
      wgmma::wait<1>(scores.values);
      pairs.change(scores);
      pairs.weigh(scores);
      wgmma::wait<0>(gradients.values);
      pairs.through_softmax(gradients, scores);
      score_gradients.round_from(gradients);
      weights.round_from(scores);
      pairs.drop(weights);
    }
    wgmma::pin(weights.words), wgmma::pin(score_gradients.words);
    step_.share_score_gradients(score_gradients);

    if constexpr (kHasChunk) {
      step_.wait_for_score_gradients();
      step_.issue_query_gradient(chunk, warpgroup_);
    }
    step_.issue_value_gradient(value_gradient_, weights);
    step_.issue_key_gradient(key_gradient_, score_gradients);
    if constexpr (kHasChunk) {
      wgmma::wait<2>(chunk.values);
      step_.stage_query_gradient(chunk, warpgroup_);
      step_.finish_chunks();
    }
    wgmma::wait<0>(value_gradient_.values, key_gradient_.values, weights.words,
                   score_gradients.words);
    step_.release_out_gradient();
    step_.release_queries();
    __syncwarp();
    step_.advance();
  }

  FMHA_DEVICE void lean_step(StepPairs pairs) {
    StepScores scores, gradients;
    PackedScores weights, score_gradients;
    step_.issue_scores(scores);
    wgmma::wait<0>(scores.values);
    pairs.weigh(scores);
    find_logit_gradients(pairs, scores, gradients);
    weights.round_from(scores);
    score_gradients.round_from(gradients);
    wgmma::pin(weights.words), wgmma::pin(score_gradients.words);
    // The value gradient runs while the other warpgroup's dS is awaited.
    step_.issue_value_gradient(value_gradient_, weights);
    step_.share_score_gradients(score_gradients);
    step_.wait_for_score_gradients();
    wgmma::wait<0>(value_gradient_.values, weights.words);

    Chunk chunk;
    step_.issue_query_gradient(chunk, warpgroup_);
    step_.issue_key_gradient(key_gradient_, score_gradients);
    step_.release_out_gradient();
    wgmma::wait<1>(chunk.values);
    step_.stage_query_gradient(chunk, warpgroup_);
    wgmma::wait<0>(key_gradient_.values, score_gradients.words);
    step_.release_queries();

    static_assert(Config::kChunks == kConsumers + 1);
    // With a constant index, this chunk's address would take a register of its own.
    if (any_lane(warpgroup_ == 0)) run_chunk(kConsumers + warpgroup_);
    step_.finish_chunks();
  }

  // The two roles fall into step one product apart, so each one's arithmetic runs under the
  // other's.
  FMHA_DEVICE void step_for_values(StepPairs pairs) {
    StepScores scores;
    PackedScores weights;
    step_.issue_scores(scores);
    pairs.look_up(parameters_.schedule);
    pairs.draw_dropout();
    wgmma::wait<0>(scores.values);
    pairs.change(scores);
    pairs.weigh(scores);
    step_.give_weights(scores);
    weights.round_from(scores);
    pairs.drop(weights);
    step_.wait_for_out_gradient();
    step_.issue_value_gradient(value_gradient_, weights);
    step_.release_queries();
    wgmma::wait<0>(value_gradient_.values, weights.words);
    step_.release_out_gradient();

    Chunk first, second;
    step_.wait_for_score_gradients();
    step_.issue_query_gradient(first, 0);
    step_.issue_query_gradient(second, kConsumers);
    wgmma::wait<1>(first.values);
    step_.stage_query_gradient(first, 0);
    wgmma::wait<0>(second.values);
    step_.stage_query_gradient(second, kConsumers);
    step_.finish_chunks();
  }

  FMHA_DEVICE void step_for_keys(StepPairs pairs) {
    StepScores weights, gradients;
    PackedScores score_gradients;
    step_.issue_weight_gradients(gradients);
    step_.wait_for_queries();
    pairs.draw_dropout();
    wgmma::wait<0>(gradients.values);
    step_.release_out_gradient();
    step_.take_weights(weights);
    pairs.through_softmax(gradients, weights);
    score_gradients.round_from(gradients);
    step_.share_score_gradients(score_gradients);

    // The key gradient runs while the first chunk is staged.
    Chunk first, second;
    step_.wait_for_score_gradients();
    step_.issue_query_gradient(first, 1);
    step_.issue_key_gradient(key_gradient_, score_gradients);
    wgmma::wait<1>(first.values);
    step_.stage_query_gradient(first, 1);
    constexpr bool kHasSecond = Config::kChunks > 1 + kConsumers;
    if constexpr (kHasSecond) step_.issue_query_gradient(second, 1 + kConsumers);
    wgmma::wait<kHasSecond>(key_gradient_.values, score_gradients.words);
    step_.release_queries();
    if constexpr (kHasSecond) {
      wgmma::wait<0>(second.values);
      step_.stage_query_gradient(second, 1 + kConsumers);
    }
    step_.finish_chunks();
  }

  FMHA_DEVICE void store(const Tile& tile) {
    const KeyGradients<Config> results = {parameters_.problem, parameters_.schedule, tile,
                                          step_.first_key_of_warp()};
    if constexpr (kRole != Role::kKeys) results.store_values(value_gradient_);
    if constexpr (kRole != Role::kValues) results.store_keys(key_gradient_);
  }

  const Parameters& parameters_;
  SharedMemory<Config>& shared_;
  const int warpgroup_;
  Step<Config> step_;
  Fragment<Config::kHeadSize> key_gradient_;
  Fragment<Config::kValueSize> value_gradient_;
};

}  // namespace fmha::sm90_backward
