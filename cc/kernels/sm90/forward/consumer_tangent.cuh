// The consumer of the Hopper forward-mode kernel: one warpgroup and its tile of 64 rows.
//
// A block takes six GEMMs, three on each side of the softmax. In its turn on the tensor cores, a
// warpgroup runs the last three of one block and the first three of the next.
#pragma once

#include "kernels/common/tile/forward/tangent_softmax.cuh"
#include "kernels/sm90/forward/tile_walk.cuh"

namespace fmha::sm90_forward {

template <class Config>
class ConsumerTangent {
 public:
  FMHA_DEVICE ConsumerTangent(const ForwardProblem& problem, SharedStorage<Config>& shared,
                              int warp)
      : problem_(problem),
        shared_(shared),
        wg_tile_(warp / kWarpgroupWarps),
        first_row_(warp % kWarpgroupWarps * kWarpRows),
        walk_(shared.tiles),
        ping_pong_(wg_tile_) {}

  FMHA_DEVICE void run() {
    while (walk_.next_run()) {
      out_ = {};
      softmax_.start_tile(place());
      query_state_.wait(shared_.query_pipelines[wg_tile_]);
      ping_pong_.sync();
#pragma unroll 1
      for (;; walk_.next_block()) {
        typename Softmax::Scores scores;
        typename Softmax::Probs probs;
        compute_qk(scores);
        softmax_.run(place(), scores, out_, probs);
        ping_pong_.sync();
        accumulate_pv(probs);
        if (walk_.is_last_block()) break;
      }
      ping_pong_.arrive();
      softmax_.store(place(), out_);
    }
  }

 private:
  using Element = typename Config::Element;
  using Softmax = TangentSoftmax<Config>;

  // A primal's buffer, and its tangent's after it.
  template <int kStages>
  class PairState {
   public:
    FMHA_DEVICE int stage() const { return 2 * pairs_.stage(); }
    FMHA_DEVICE void wait(Pipeline<kStages>& pipeline) const {
      pipeline.wait(stage(), pairs_.phase()), pipeline.wait(stage() + 1, pairs_.phase());
    }
    FMHA_DEVICE void release(Pipeline<kStages>& pipeline) {
      pipeline.release(stage()), pipeline.release(stage() + 1);
      pairs_.advance();
    }

   private:
    static_assert(kStages % 2 == 0);
    PipelineState<kStages / 2> pairs_;
  };

  FMHA_DEVICE void compute_qk(typename Softmax::Scores& scores) {
    key_state_.wait(shared_.key_pipeline);
    const int first_query = opaque(wg_tile_ * Config::kQueryStages + query_state_.stage());
    const auto query = [&](int part) {
      return wgmma::k_major(shared_.queries[0], first_query + part);
    };
    const auto key = [&](int part) {
      return wgmma::k_major(shared_.keys, key_state_.stage() + part);
    };
    wgmma::gemm_ss<Element>(scores.primal.values, query(0), key(0));
    wgmma::gemm_ss<Element>(scores.tangent.values, query(1), key(0));
    wgmma::gemm_ss<Element>(scores.tangent.values, query(0), key(1), true);
    ping_pong_.arrive();
    wgmma::wait<0>(scores.primal.values, scores.tangent.values);
    key_state_.release(shared_.key_pipeline);
    if (walk_.is_last_block()) query_state_.release(shared_.query_pipelines[wg_tile_]);
    __syncwarp();
  }

  FMHA_DEVICE void accumulate_pv(typename Softmax::Probs& probs) {
    value_state_.wait(shared_.value_pipeline);
    const int stage = value_state_.stage();
    wgmma::gemm_rs_dual<Element>(out_.primal.values, out_.tangent.values, probs.primal.words,
                                 probs.tangent.words, wgmma::mn_major(shared_.values, stage),
                                 wgmma::mn_major(shared_.values, stage + 1));
    wgmma::wait<0>(out_.primal.values, out_.tangent.values, probs.primal.words,
                   probs.tangent.words);
    if (__builtin_expect(Config::is_retry(problem_.options), false)) {
      shared_.cleared_values[stage].spoil(probs.primal, out_.tangent);
      shared_.cleared_values[stage + 1].spoil(probs.primal, out_.tangent);
      __syncwarp();
    }
    value_state_.release(shared_.value_pipeline);
    __syncwarp();
  }

  FMHA_DEVICE typename Softmax::Place place() const {
    const auto& tile = walk_.tile();
    return {{problem_, tile, shared_.rows[wg_tile_] + first_row_},
            walk_.block(),
            tile.interior[wg_tile_]};
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int wg_tile_, first_row_;
  TileWalk<Config> walk_;
  const PingPong<Config::kWgTiles> ping_pong_;
  PairState<Config::kQueryStages> query_state_;
  PairState<Config::kKeyStages> key_state_, value_state_;
  Dual<Fragment<Config::kValueSize>> out_;
  Softmax softmax_;
};

}  // namespace fmha::sm90_forward
