// The parts of one step of the backward pass, for one warpgroup and 64 keys.
//
// Scores are computed transposed, with keys as rows. The weights and the scores' gradient are then
// already the left operands, in registers, that the value and key gradients need.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/sm90/backward/config.cuh"
#include "kernels/sm90/backward/stash.cuh"

namespace fmha::sm90_backward {

template <class Config>
class Step {
 public:
  using Element = typename Config::Element;
  using StepScores = Fragment<Config::kBlockQueries>;
  using PackedScores = PackedFragment<Element, Config::kBlockQueries>;
  using Chunk = Fragment<kChunkSide>;

  // `first_key` is the warpgroup's within the tile, and `warp` counts within the warpgroup.
  FMHA_DEVICE Step(SharedMemory<Config>& shared, int first_key, int warp)
      : shared_(shared), first_key_(first_key), warp_(warp) {}

  FMHA_DEVICE void advance() { cursor_.advance(); }

  // Within the tile.
  FMHA_DEVICE int first_key_of_warp() const { return first_key_ + warp_ * kWarpRows; }

  // Products. Each starts one batch.

  FMHA_DEVICE void wait_for_queries() { shared_.query_pipeline.wait(cursor_); }

  FMHA_DEVICE void issue_scores(StepScores& scores) {
    wait_for_queries();
    wgmma::multiply<Element>(scores.values, wgmma::along_depth(&shared_.keys, 0, 0, first_key_),
                             wgmma::along_depth(shared_.queries, cursor_.stage()));
  }

  FMHA_DEVICE void wait_for_out_gradient() { shared_.out_pipeline.wait(out_cursor()); }

  FMHA_DEVICE void issue_weight_gradients(StepScores& gradients) {
    wait_for_out_gradient();
    wgmma::multiply<Element>(gradients.values,
                             wgmma::along_depth(&shared_.values, 0, 0, first_key_),
                             wgmma::along_depth(shared_.out_gradients, out_cursor().stage()));
  }

  FMHA_DEVICE void issue_value_gradient(Fragment<Config::kValueSize>& sums, PackedScores& weights) {
    wgmma::multiply_add<Element>(sums.values, weights.words,
                                 wgmma::across_depth(shared_.out_gradients, out_cursor().stage()));
  }

  FMHA_DEVICE void issue_key_gradient(Fragment<Config::kHeadSize>& sums, PackedScores& gradients) {
    wgmma::multiply_add<Element>(sums.values, gradients.words,
                                 wgmma::across_depth(shared_.queries, cursor_.stage()));
  }

  FMHA_DEVICE void wait_for_score_gradients() {
    shared_.score_pipeline.wait(ScoreCursor(sum_cursor_));
  }

  FMHA_DEVICE void issue_query_gradient(Chunk& sums, int chunk) {
    const int band = chunk % Config::kBands, panel = chunk / Config::kBands;
    wgmma::multiply<Element>(
        sums.values,
        wgmma::across_depth(shared_.score_gradients, ScoreCursor(sum_cursor_).stage(), band),
        wgmma::across_depth(&shared_.keys, 0, panel));
  }

  FMHA_DEVICE void release_queries() { shared_.query_pipeline.release(cursor_); }
  FMHA_DEVICE void release_out_gradient() { shared_.out_pipeline.release(out_cursor()); }

  // Once the warpgroup's share of a step's query gradient is staged.
  FMHA_DEVICE void finish_chunks() {
    shared_.score_pipeline.release(ScoreCursor(sum_cursor_));
    sum_cursor_.advance();
  }

  // Hand-overs through shared memory.

  FMHA_DEVICE const BandStatistics* statistics() const {
    return shared_.statistics[cursor_.stage()];
  }
  FMHA_DEVICE void wait_for_score_buffer() { shared_.score_pipeline.acquire(ScoreCursor(cursor_)); }
  FMHA_DEVICE auto& score_buffer() { return shared_.score_gradients[ScoreCursor(cursor_).stage()]; }

  // One buffer is enough: the giver's step cannot end before the taker has used these.
  FMHA_DEVICE void give_weights(const StepScores& weights) {
    stash<kWeightQuads>(weights, strided(shared_.weights));
    __syncwarp();
    if (lane_index() == 0) shared_.weights_given.arrive();
  }

  FMHA_DEVICE void take_weights(StepScores& weights) {
    shared_.weights_given.wait(cursor_.stage());
    unstash<kWeightQuads>(weights, strided(shared_.weights));
  }

  // The weights that registers cannot hold, if any, wait where `chunk` will next be staged.
  FMHA_DEVICE void stash_weights(const StepScores& weights, int chunk) {
    if constexpr (kStashedQuads > 0) wait_for_chunk_buffer(chunk);
    stash<kStashedQuads>(weights, chunk_buffer(chunk));
  }

  FMHA_DEVICE void unstash_weights(StepScores& weights, int chunk) {
    unstash<kStashedQuads>(weights, chunk_buffer(chunk));
  }

  FMHA_DEVICE void share_score_gradients(PackedScores& gradients) {
    Barrier& full = shared_.score_pipeline.acquire(ScoreCursor(cursor_));
    auto& target = score_buffer();
    const int row = first_key_of_warp() + anew(threadIdx.x) % 16;
#pragma unroll
    for (int group = 0; group < Config::kBlockQueries / 16; ++group) {
      const uint32_t* words = gradients.words + 4 * group;
      uint4& chunk = target.chunk_at(row, group * 16 + lane_index() / 16 * 8);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    reinterpret_cast<cute::uint128_t&>(chunk));
    }
    publish(full);
  }

  FMHA_DEVICE void stage_query_gradient(Chunk& sums, int chunk) {
    wait_for_chunk_buffer(chunk);
    stash<kChunkSide / 8>(sums, chunk_buffer(chunk));
    publish(shared_.chunk_staged[sum_cursor_.count() % kWriters][chunk]);
  }

 private:
  using ScoreCursor = Cursor<Config::kScoreStages>;

  static constexpr int kWeightQuads = Config::kBlockQueries / 8;
  // As few as avoid spills, since these kernels are bound by shared memory's bandwidth. Of the
  // general kernels, only that with two bands of queries needs any.
  static constexpr int kStashedQuads = Config::kPlan == Plan::kLean ? 2
                                       : Config::kBands > 1         ? 8
                                                                    : 0;
  static_assert(kStashedQuads <= kChunkSide / 8);

  FMHA_DEVICE void wait_for_chunk_buffer(int chunk) {
    const uint32_t count = sum_cursor_.count();
    uint32_t use = count / Config::kSumStages;
    if constexpr (Config::kChunkBuffers < Config::kChunks) {
      const int uses_per_step =
          divide_rounding_up(Config::kChunks - Config::buffer_of(chunk), kConsumers);
      use = use * uses_per_step + chunk / kConsumers;
    }
    shared_.chunk_free[count % Config::kSumStages][Config::buffer_of(chunk)].wait(use % 2 ^ 1);
  }

  FMHA_DEVICE auto strided(float4* buffer) const {
    return
        [own = buffer + thread()](int index) -> float4& { return own[index * kWarpgroupThreads]; };
  }

  FMHA_DEVICE auto chunk_buffer(int chunk) const {
    return strided(
        shared_.chunks[sum_cursor_.count() % Config::kSumStages][Config::buffer_of(chunk)]);
  }

  FMHA_DEVICE auto out_cursor() const { return Cursor<Config::kOutStages>(cursor_); }
  FMHA_DEVICE int thread() const {
    return Config::kHasStretches && Config::kBands == 1 ? anew(threadIdx.x) % kWarpgroupThreads
                                                        : warp_ * kWarpThreads + lane_index();
  }

  // Tells the tensor cores or TMA that this warp's writes to shared memory are done.
  static FMHA_DEVICE void publish(Barrier& barrier) {
    fence_for_async_units();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

  SharedMemory<Config>& shared_;
  const int first_key_, warp_;
  Cursor<2> cursor_;
  Cursor<2> sum_cursor_;  // The step whose query gradient comes next, which may lag.
};

}  // namespace fmha::sm90_backward
