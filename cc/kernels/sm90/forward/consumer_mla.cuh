// The computing side of the Hopper kernel for latents, whose values are the start of their keys.
//
// A slab's output fills the registers of two warpgroups, which keep half of its columns each. The
// first also makes the weights, and hands them to the second. Shared memory holds only two blocks,
// so each is finished and handed back before the next one is begun.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class LatentConsumer {
 public:
  FMHA_DEVICE LatentConsumer(const ForwardProblem& problem, SharedMemory<Config>& shared, int warp)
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
      store_results<Element, Results::kPlain, Scores::kPlain>(problem_, tile, warp_rows(), summary,
                                                              out_, half_ * kOwnColumns);
    }
  }

 private:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  static constexpr int kKeys = Config::kBlockKeys, kOwnColumns = Config::kValueSize / 2;
  using Weights = PackedFragment<Element, kKeys>;

  struct Weighing : Config {
    static constexpr Scores kOptions = Scores::kPlain;
    static constexpr bool kHasScales = false, kMayLackRows = true;
    using Weight = Element;
  };

  FMHA_DEVICE RowSummary lead(const Tile& tile, int blocks) {
    const auto place = [&](int block) -> typename Weigher<Weighing>::Place {
      return {{problem_, tile, warp_rows()}, block, tile.interior[0]};
    };
    Weigher<Weighing> weigher[1];
    weigher[0].start_tile(place(0));
    const auto shortcut = Weigher<Weighing>::shortcut(place(0));
    shared_.query_pipelines[0].wait(query_cursor_);
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      Fragment<kKeys> scores[] = {multiply_keys()};
      if (block == 0) shared_.query_pipelines[0].release(query_cursor_);

      Weights weights[1];
      RowFactors shrink;
      if (!Weigher<Weighing>::may_try(weigher, shortcut.blocks.contains(block)) ||
          !Weigher<Weighing>::try_quickly(weigher, shortcut.scale, scores, weights)) {
        weigher[0].find_logits(place(block), scores[0]);
        weigher[0].weigh(place(block), scores[0], shrink, weights[0]);
      }
      shared_.handover.send(handover_cursor_, first_row_, shrink.of_row, weights);
      add_values(weights[0], shrink.of_row, block == blocks - 1);
    }
    query_cursor_.advance();
    const RowSummary summary = weigher[0].summarize(problem_, tile);
    float factors[kLaneRows];
    spread_rows(summary.inverse_sum, factors);
    shared_.handover.send(handover_cursor_, first_row_, factors);
    return summary;
  }

  FMHA_DEVICE RowSummary follow(int blocks) {
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      Weights weights;
      float shrink[kLaneRows];
      shared_.handover.receive(handover_cursor_, first_row_, shrink, &weights);
      shared_.key_pipeline.wait(key_cursor_);
      add_values(weights, shrink, block == blocks - 1);
    }
    float factors[kLaneRows];
    shared_.handover.receive(handover_cursor_, first_row_, factors);
    return {of_kept_row(factors)};  // Only the first half writes `lse`.
  }

  FMHA_DEVICE Fragment<kKeys> multiply_keys() {
    Fragment<kKeys> scores;
    shared_.key_pipeline.wait(key_cursor_);
    wgmma::multiply<Element>(scores.values, wgmma::along_depth(shared_.queries[0], 0),
                             wgmma::along_depth(shared_.keys, key_cursor_.stage()));
    wgmma::wait<0>(scores.values);
    return scores;
  }

  // This hands the block back. A tile's first overwrites the output.
  FMHA_DEVICE void add_values(Weights& weights, const float (&shrink)[kLaneRows], bool is_first) {
    if (any_lane(shrink[0] != 1.f || shrink[1] != 1.f)) out_.scale_rows(shrink);
    const auto values =
        wgmma::across_depth(shared_.keys, key_cursor_.stage(), half_ * kOwnColumns / kPanelColumns);
    wgmma::multiply_add<Element>(out_.values, weights.words, values, !is_first);
    wgmma::wait<0>(out_.values, weights.words);
    shared_.key_pipeline.release(key_cursor_);
    key_cursor_.advance();
  }

  FMHA_DEVICE const TileRow* warp_rows() const { return shared_.rows[0] + first_row_; }

  const ForwardProblem& problem_;
  SharedMemory<Config>& shared_;
  const int half_, first_row_;
  Cursor<1> query_cursor_, handover_cursor_;
  Cursor<Config::kKeyStages> key_cursor_;
  Fragment<kOwnColumns> out_;
};

}  // namespace fmha::sm90_forward
