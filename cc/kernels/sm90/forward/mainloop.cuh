// A computing warpgroup's way through the tiles and buffers of the Hopper forward kernel.
//
// In each of its turns at the tensor cores, a warpgroup issues the scores of one block and the
// weighted values of the block before. Blocks form one stream across tiles, so a tile's last values
// go with the next tile's first scores, and the tensor cores never drain.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Stream {
 public:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;

  FMHA_DEVICE Stream(const ForwardProblem& problem, SharedMemory<Config>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        slab_(warp / kWarpgroupWarps),
        first_row_(warp % kWarpgroupWarps * kWarpRows),
        turns_(slab_) {}

  template <class Consumer>
  FMHA_DEVICE void run(Consumer& consumer) {
    // Without a plan, the grid is never larger than the number of tiles.
    if (!wait_for_tile() && Config::kIsPlanned) return;
    consumer.begin_stream();
    while (true) {
      consumer.run_other_blocks();
      const Tile& finished = *tile_;
      if (!wait_for_tile()) return consumer.end_stream(finished);
      if (Config::kHasStretches && !any_lane(tile_->starts_its_rows())) {
        ++block_;
        continue;
      }
      query_cursor_.advance();
      consumer.follow(finished);
    }
  }

  // Where it stands.

  FMHA_DEVICE const Tile& tile() const { return *tile_; }
  FMHA_DEVICE int slab() const { return slab_; }
  FMHA_DEVICE int first_row() const { return first_row_; }
  FMHA_DEVICE const TileRow* warp_rows() const { return shared_.rows[slab_] + first_row_; }
  // The one whose scores were issued last. It counts down to 0.
  FMHA_DEVICE int block() const { return block_; }
  FMHA_DEVICE void advance() { --block_; }
  FMHA_DEVICE bool is_interior() const { return tile_->interior[slab_].contains(block_); }

  // Products.

  FMHA_DEVICE void wait_for_queries() { shared_.query_pipelines[slab_].wait(query_cursor_); }
  FMHA_DEVICE auto& queries() { return shared_.queries[slab_][query_cursor_.stage()]; }
  FMHA_DEVICE void take_turn() const { turns_.take(); }
  FMHA_DEVICE void pass_turn() const { turns_.pass(); }

  // This takes a turn.
  template <class Scores>
  FMHA_DEVICE void issue_scores(Scores& scores) {
    shared_.key_pipeline.wait(key_cursor_);
    take_turn();
    int query_buffer = slab_ * Config::kQueryStages + query_cursor_.stage();
    if constexpr (Config::kHeadSize > 128 && (Config::kIsPlanned || Config::kKeepsResiduals))
      query_buffer = anew(query_buffer);
    wgmma::multiply<typename Config::Product>(
        scores.values, wgmma::along_depth(shared_.queries[0], query_buffer),
        wgmma::along_depth(shared_.keys, key_cursor_.stage()));
  }

  template <int kRunning, class Scores>
  FMHA_DEVICE void wait_for_scores(Scores& scores) {
    wgmma::wait<kRunning>(scores.values);
    shared_.key_pipeline.release(key_cursor_);
    key_cursor_.advance();
    if (block_ == 0 && tile_->ends_its_rows()) {
      shared_.query_pipelines[slab_].release(query_cursor_);
    }
  }

  template <class Weights>
  FMHA_DEVICE void issue_values(Fragment<Config::kValueSize>& out, Weights& weights,
                                bool keep_out) {
    if constexpr (Config::kIs8Bit) {
      const auto values = wgmma::along_depth(shared_.bytes.values, value_cursor_.stage());
      value_pipeline().wait(value_cursor_);
      wgmma::multiply_add<E4m3>(out.values, weights.words, values, keep_out);
    } else {
      const auto values = wgmma::across_depth(shared_.values, value_cursor_.stage());
      value_pipeline().wait(value_cursor_);
      if constexpr (Config::kSumsByProduct) {
        wgmma::multiply_add<Element>(out.values, weights.words, values, keep_out,
                                     wgmma::row_sums_into(weight_sums_.values, shared_.row_summer));
      } else {
        wgmma::multiply_add<Element>(out.values, weights.words, values, keep_out);
      }
    }
  }

  template <class Weights>
  FMHA_DEVICE void finish_values(Fragment<Config::kValueSize>& out, Weights& weights) {
    wgmma::wait<0>(out.values, weights.words);
    if constexpr (Config::kSumsByProduct) wgmma::pin(weight_sums_.values);
    if constexpr (Config::kMayRetry) {
      if (__builtin_expect(Config::is_retry(problem_.options), false)) {
        cleared_values()[value_cursor_.stage()].spoil(weights, out);
        __syncwarp();
      }
    }
    value_pipeline().release(value_cursor_);
    value_cursor_.advance();
  }

  // The kept row's over a pair of lanes, in the block whose values were finished last.
  FMHA_DEVICE float weight_sum() {
    return pair_sum({weight_sums_.at(0, 0) + weight_sums_.at(0, 1),
                     weight_sums_.at(1, 0) + weight_sums_.at(1, 1)});
  }

 private:
  FMHA_DEVICE bool wait_for_tile() {
    tile_ = &shared_.tiles.wait_for(tile_position_);
    tile_position_.advance();
    block_ = tile_->blocks.count - 1;
    return block_ >= 0;
  }

  FMHA_DEVICE auto& value_pipeline() {
    if constexpr (Config::kIs8Bit) {
      return shared_.bytes.pipeline;
    } else {
      return shared_.value_pipeline;
    }
  }

  FMHA_DEVICE const auto* cleared_values() const {
    if constexpr (Config::kIs8Bit) {
      return shared_.bytes.cleared_values;
    } else {
      return shared_.cleared_values;
    }
  }

  const ForwardProblem& problem_;
  SharedMemory<Config>& shared_;
  const int slab_, first_row_;
  const Turns<Config::kSlabs> turns_;

  typename TileQueue<Config>::Position tile_position_;
  Cursor<Config::kQueryStages> query_cursor_;
  Cursor<Config::kKeyStages> key_cursor_;
  Cursor<Config::kIs8Bit ? 2 : Config::kKeyStages> value_cursor_;
  const Tile* tile_;
  int block_;
  Fragment<8> weight_sums_;  // With `Config::kSumsByProduct`.
};

}  // namespace fmha::sm90_forward
