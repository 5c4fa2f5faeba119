// The consumer of the Hopper MLA kernel, whose values are the start of their keys.
//
// A 64-row tile's O fills the registers of two warpgroups, which keep half of its columns each. The
// first also computes P, and hands it to the second. Shared memory holds only two blocks, so each
// is finished and released before the next one is begun.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class ConsumerMla {
 public:
  FMHA_DEVICE ConsumerMla(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        half_(warp / kWarpgroupWarps),
        first_row_(warp % kWarpgroupWarps * kWarpRows) {}

  FMHA_DEVICE void run() {
    for (typename TileQueue<Config>::Position position;; position.advance()) {
      const Tile& tile = shared_.tiles.wait_for(position);
      const int blocks = __shfl_sync(kAllLanes, tile.blocks.count, 0);
      if (blocks == 0) return;
      const RowSummary summary = half_ == 0 ? lead(tile, blocks) : follow(blocks);
      store_output<Config>(problem_, tile, warp_rows(), summary, out_, half_ * kOwnColumns);
    }
  }

 private:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  static constexpr int kKeys = Config::kBlockN, kOwnColumns = Config::kValueSize / 2;
  using Probs = PackedFragment<Element, kKeys>;

  FMHA_DEVICE RowSummary lead(const Tile& tile, int blocks) {
    const auto place = [&](int block) -> typename ScaledSoftmax<Config>::Place {
      return {{problem_, tile, warp_rows()}, block, tile.interior[0]};
    };
    ScaledSoftmax<Config> softmax[1];
    softmax[0].start_tile(place(0));
    const auto fast_path = ScaledSoftmax<Config>::fast_path(place(0));
    shared_.query_pipelines[0].wait(query_state_);
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      Fragment<kKeys> scores[] = {compute_qk()};
      if (block == 0) shared_.query_pipelines[0].release(query_state_);

      Probs probs[1];
      RowFactors rescale;
      if (!ScaledSoftmax<Config>::may_try(softmax, fast_path.blocks.contains(block)) ||
          !ScaledSoftmax<Config>::try_fast_path(softmax, fast_path.scale, scores, probs)) {
        softmax[0].find_logits(place(block), scores[0]);
        softmax[0].online_softmax(place(block), scores[0], rescale, probs[0]);
      }
      shared_.handover.send(handover_state_, first_row_, rescale.of_row, probs);
      accumulate_pv(probs[0], rescale.of_row, block == blocks - 1);
    }
    query_state_.advance();
    const RowSummary summary = softmax[0].summarize(problem_, tile);
    float factors[kLaneRows];
    spread_rows(summary.inverse_sum, factors);
    shared_.handover.send(handover_state_, first_row_, factors);
    return summary;
  }

  FMHA_DEVICE RowSummary follow(int blocks) {
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      Probs probs;
      float rescale[kLaneRows];
      shared_.handover.receive(handover_state_, first_row_, rescale, &probs);
      shared_.key_pipeline.wait(key_state_);
      accumulate_pv(probs, rescale, block == blocks - 1);
    }
    float factors[kLaneRows];
    shared_.handover.receive(handover_state_, first_row_, factors);
    return {of_kept_row(factors)};  // Only the first half writes `lse`.
  }

  FMHA_DEVICE Fragment<kKeys> compute_qk() {
    Fragment<kKeys> scores;
    shared_.key_pipeline.wait(key_state_);
    wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(shared_.queries[0], 0),
                            wgmma::k_major(shared_.keys, key_state_.stage()));
    wgmma::wait<0>(scores.values);
    return scores;
  }

  // This releases the block's buffer. A tile's first block overwrites O.
  FMHA_DEVICE void accumulate_pv(Probs& probs, const float (&rescale)[kLaneRows], bool is_first) {
    if (any_lane(rescale[0] != 1.f || rescale[1] != 1.f)) out_.scale_rows(rescale);
    const auto values = wgmma::mn_major(shared_.keys, key_state_.stage(),
                                        half_ * kOwnColumns / SwizzleAtom::kColumns);
    wgmma::gemm_rs<Element>(out_.values, probs.words, values, !is_first);
    wgmma::wait<0>(out_.values, probs.words);
    shared_.key_pipeline.release(key_state_);
    key_state_.advance();
  }

  FMHA_DEVICE const TileRow* warp_rows() const { return shared_.rows[0] + first_row_; }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int half_, first_row_;
  PipelineState<1> query_state_, handover_state_;
  PipelineState<Config::kKeyStages> key_state_;
  Fragment<kOwnColumns> out_;
};

}  // namespace fmha::sm90_forward
