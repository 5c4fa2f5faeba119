// The mainloop of the Hopper forward kernel: a consumer warpgroup's way through tiles and buffers.
//
// Each time the ping-pong gives it the tensor cores, a warpgroup issues the QK GEMM of one block
// and the PV GEMM of the block before. The loop runs on across tiles, so a tile's last PV goes with
// the next tile's first QK, and the tensor cores never drain. The 8-bit consumer has a loop of its
// own over the same buffers.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/sm90/forward/config.cuh"
#include "kernels/sm90/forward/prepare_q.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Mainloop {
 public:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;

  FMHA_DEVICE Mainloop(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        wg_tile_(warp / kWarpgroupWarps),
        first_row_(warp % kWarpgroupWarps * kWarpRows),
        ping_pong_(wg_tile_) {}

  template <class Consumer>
  FMHA_DEVICE void run(Consumer& consumer) {
    // Without a plan, the grid is never larger than the number of tiles.
    if (!wait_for_tile() && Config::kIsPlanned) return;
    consumer.start_first_tile();
    while (true) {
      consumer.run_other_blocks();
      const Tile& finished = *tile_;
      if (!wait_for_tile()) return consumer.finish_last_tile(finished);
      if (continues_rows()) {
        continue_rows();
        continue;
      }
      start_new_rows();
      consumer.switch_tile(finished);
    }
  }

  // Returns false if none is left.
  FMHA_DEVICE bool wait_for_tile() {
    tile_ = &shared_.tiles.wait_for(tile_position_);
    tile_position_.advance();
    block_ = tile_->blocks.count - 1;
    return block_ >= 0;
  }

  // Whether it is a further block run of the same rows. One of the next two must follow.
  FMHA_DEVICE bool continues_rows() const {
    return Config::kHasBlockRuns && !any_lane(tile_->starts_its_rows());
  }
  FMHA_DEVICE void continue_rows() { ++block_; }
  FMHA_DEVICE void start_new_rows() { query_state_.advance(); }

  // The current position.

  FMHA_DEVICE const Tile& tile() const { return *tile_; }
  FMHA_DEVICE int wg_tile() const { return wg_tile_; }
  FMHA_DEVICE int first_row() const { return first_row_; }
  FMHA_DEVICE const TileRow* warp_rows() const {
    // Each is the form in which ptxas fits those kernels without a spill.
    if constexpr (Config::kWidens)
      return shared_.rows[0] + (opaque(threadIdx.x) / kWarpSize - kWarpgroupWarps) * kWarpRows;
    return shared_.rows[wg_tile_] + first_row_;
  }
  // The block whose QK GEMM was issued last. It counts down to 0.
  FMHA_DEVICE int block() const { return block_; }
  FMHA_DEVICE void advance() { --block_; }
  FMHA_DEVICE bool is_interior() const { return tile_->interior[wg_tile_].contains(block_); }

  // GEMMs.

  FMHA_DEVICE void wait_for_queries() { shared_.query_pipelines[wg_tile_].wait(query_state_); }
  FMHA_DEVICE auto& queries() { return shared_.queries[wg_tile_][query_state_.stage()]; }
  FMHA_DEVICE void move_q_to_regs() {
    if constexpr (Config::kQColumnsInRegs > 0) load_q_to_regs(q_in_regs_, queries());
  }
  FMHA_DEVICE void ping_pong_sync() const { ping_pong_.sync(); }
  FMHA_DEVICE void ping_pong_arrive() const { ping_pong_.arrive(); }

  // `issue_qk` and `issue_pv` include these waits and `ping_pong_sync`, except in 8 bits.
  FMHA_DEVICE void wait_for_keys() { shared_.key_pipeline.wait(key_state_); }
  FMHA_DEVICE void wait_for_values() { value_pipeline().wait(value_state_); }
  FMHA_DEVICE void wait_for_next_values() {
    auto next = value_state_;
    next.advance();
    value_pipeline().wait(next);
  }

  template <class Scores>
  FMHA_DEVICE void issue_qk(Scores& scores) {
    if constexpr (!Config::kIs8Bit) wait_for_keys(), ping_pong_sync();
    int query_buffer = wg_tile_ * Config::kQueryStages + query_state_.stage();
    if constexpr (Config::kHeadSize > 128 && (Config::kIsPlanned || Config::kKeepsResiduals))
      query_buffer = opaque(query_buffer);
    const auto queries = wgmma::k_major(shared_.queries[0], query_buffer);
    const auto keys = wgmma::k_major(shared_.keys, key_state_.stage());
    if constexpr (Config::kQColumnsInRegs > 0) {
      wgmma::gemm_rs_then_ss<typename Config::QkElement>(scores.values, q_in_regs_, queries, keys);
    } else if constexpr (Config::kHasLinearExp) {
      wgmma::gemm_ss(scores.values, queries, keys, shared_.bytes.score_offset);
    } else {
      wgmma::gemm_ss<typename Config::QkElement>(scores.values, queries, keys);
    }
  }

  template <int kRunning, class Scores>
  FMHA_DEVICE void wait_qk(Scores& scores) {
    wgmma::wait<kRunning>(scores.values);
    if constexpr (Config::kStagesScales) {
      if (problem_.key_scales.is_by_row) apply_key_scales(scores);
    }
    shared_.key_pipeline.release(key_state_);
    key_state_.advance();
    if (!Config::kIs8Bit && block_ == 0 && tile_->ends_its_rows()) release_queries();
  }

  // After the rows' last QK. The 8-bit consumer calls it itself, to keep the test out of its loop.
  FMHA_DEVICE void release_queries() { shared_.query_pipelines[wg_tile_].release(query_state_); }

  template <class Probs>
  FMHA_DEVICE void issue_pv(Fragment<Config::kValueSize>& out, Probs& probs, bool keep_out) {
    if constexpr (Config::kIs8Bit) {
      using Block = typename SharedStorage8Bit<Config>::ValueBlock;
      const auto values = wgmma::k_major(reinterpret_cast<const Block*>(&shared_.bytes.values), 0)
                              .from_column(value_state_.stage() * Block::kColumns);
      if constexpr (Config::kSumsByMma) {
        wgmma::gemm_rs<E4m3>(out.values, probs.words, values, keep_out,
                             wgmma::row_sums_into(prob_sums_.values, shared_.row_summer));
      } else {
        wgmma::gemm_rs<E4m3, Config::kMaxGemmWidth>(out.values, probs.words, values, keep_out);
      }
    } else {
      const auto values = wgmma::mn_major(shared_.values, value_state_.stage());
      wait_for_values();
      if constexpr (Config::kSumsByMma) {
        wgmma::gemm_rs<Element>(out.values, probs.words, values, keep_out,
                                wgmma::row_sums_into(prob_sums_.values, shared_.row_summer));
      } else {
        wgmma::gemm_rs<typename Config::Prob, Config::kMaxGemmWidth>(out.values, probs.words,
                                                                     values, keep_out);
      }
    }
  }

  template <int kRunning = 0, class Probs>
  FMHA_DEVICE void wait_pv(Fragment<Config::kValueSize>& out, Probs& probs) {
    wgmma::wait<kRunning>(out.values, probs.words);
    if constexpr (Config::kSumsByMma) wgmma::fence_operands(prob_sums_.values);
    if constexpr (Config::kMayRetry) {
      if (__builtin_expect(Config::is_retry(problem_.options), false)) {
        cleared_values()[value_state_.stage()].spoil(probs, out);
        __syncwarp();
      }
    }
    value_pipeline().release(value_state_);
    value_state_.advance();
  }

  // The kept row's sum of P over a pair of lanes, in the block whose PV GEMM finished last.
  FMHA_DEVICE float prob_sum() {
    return pair_sum(
        {prob_sums_.at(0, 0) + prob_sums_.at(0, 1), prob_sums_.at(1, 0) + prob_sums_.at(1, 1)});
  }

  // With FP8, a whole row's.
  FMHA_DEVICE float prob_sum(int row) { return prob_sums_.at(row, 0); }

 private:
  // In float32, since a key that was rounded again would move large logits.
  template <class Scores>
  FMHA_DEVICE void apply_key_scales(Scores& scores) const {
    const float* const scales = shared_.key_landing.scales[key_state_.stage()];
#pragma unroll
    for (int slot = 0; slot < Scores::kSlots; slot += 2) {
      const auto pair =
          *reinterpret_cast<const float2*>(scales + column_of_slot(slot, quad_lane()));
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row)
        scores.at(row, slot) *= pair.x, scores.at(row, slot + 1) *= pair.y;
    }
    __syncwarp();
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
  SharedStorage<Config>& shared_;
  const int wg_tile_, first_row_;
  const PingPong<Config::kHasPingPong ? Config::kWgTiles : 1> ping_pong_;

  typename TileQueue<Config>::Position tile_position_;
  PipelineState<Config::kQueryStages> query_state_;
  PipelineState<Config::kKeyStages> key_state_;
  PipelineState<Config::kPvStages> value_state_;
  const Tile* tile_;
  int block_;
  uint32_t q_in_regs_[max(Config::kQColumnsInRegs / 4, 1)];
  Fragment<8> prob_sums_;  // With `Config::kSumsByMma`.
};

}  // namespace fmha::sm90_forward
