// The arithmetic on one step's pairs: from scores to weights, and from the weights' gradient back.
#pragma once

#include "kernels/common/tile/backward/options.cuh"
#include "kernels/common/tile/mask.cuh"

namespace fmha {

// `Step` says where the warp's keys, the statistics and the buffer for score gradients are.
template <class Config, class Step>
class BackwardSoftmax {
 public:
  using Tile = typename Config::Tile;
  using StepScores = Fragment<Config::kBlockM>;
  using PackedScores = PackedFragment<typename Config::Element, Config::kBlockM>;

  FMHA_DEVICE BackwardSoftmax(const BackwardProblem& problem, Step& step, const Tile& tile,
                              BackwardStep place, bool is_interior,
                              VisibleKeys<Config::kQBlocks>& visible)
      : problem_(problem.forward),
        step_(step),
        tile_(tile),
        block_(place.block),
        head_(place.head),
        is_interior_(is_interior),
        visible_(visible),
        options_(problem, step, tile, place, visible) {}

  // These two need no scores, so they run under a product.

  FMHA_DEVICE void look_up(const BackwardTileScheduler& scheduler) {
    if constexpr (kHasChanges) options_.load_bias();
    if constexpr (Config::kHasBlockRuns) {
      if (!is_interior_) options_.find_visible(scheduler);
    } else if constexpr (Config::kRemembersVisibleKeys) {
      // A ragged batch's ranges come from global memory, so the heads of a block share them.
      if (!is_interior_ && (head_ == 0 || scheduler.head_by_head)) {
        const auto bits = [&](int row) { return slot_bits(queries_of(row), quad_lane(), 0); };
        visible_.shares[0] = __byte_perm(bits(0), bits(1), 0x5410);
      }
    }
  }

  FMHA_DEVICE void draw_dropout() {
    if constexpr (kHasChanges) {
      if (options_.has_dropout()) options_.draw_dropout();
    }
  }

  // Comes before `compute_probs`.
  FMHA_DEVICE void change(StepScores& scores) {
    if constexpr (kHasChanges) options_.change(scores);
  }

  // Scores become weights, in place. The mask follows the scale, which may thus have any sign.
  FMHA_DEVICE void compute_probs(StepScores& scores) {
    const float scale = kHasChanges ? options_.factor_left() : tile_.scale;
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      const float factor = has_large_lse(q_block) ? scale : scale * kLog2OfE;
      for_each_slot(q_block, &QBlockStats::shifts, [&](int row, int slot, float shift) {
        scores.at(row, slot) = fmaf(scores.at(row, slot), factor, -shift);
      });
    }
    // The branches come after the shifts, so that those load under the product.
    if (!Config::kHasOneBranch ||
        any_lane(!is_interior_ || has_large_lse(0) || has_large_lse(Config::kQBlocks - 1))) {
#pragma unroll
      for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
        if (any_lane(has_large_lse(q_block))) subtract_lse_low(scores, q_block);
      }
      if (!is_interior_) mask(scores);
    }
#pragma unroll
    for (float& score : scores.values) score = fast_exp2(score);
  }

  // Dropout's factor is left for the value gradient's store.
  FMHA_DEVICE void drop(PackedScores& probs) {
    if (options_.has_dropout()) options_.drop(probs);
  }

  // The gradient of the dropped weights becomes that of the scaled scores, in place.
  // It takes the weights in float32: an offset of the keys would magnify their rounding in dQ.
  FMHA_DEVICE void compute_ds(StepScores& dp, StepScores& probs) {
    compute_dlogits(dp, probs);
    through_changes(dp);
  }

  // Its two parts.

  FMHA_DEVICE void through_changes(StepScores& dp) {
    if constexpr (kHasChanges) options_.through_changes(dp);
  }

  FMHA_DEVICE void compute_dlogits(StepScores& dp, StepScores& probs) {
    const auto subtract_and_multiply = [&](float factor) {
#pragma unroll
      for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
        for_each_slot(q_block, &QBlockStats::deltas, [&](int row, int slot, float delta) {
          dp.at(row, slot) = probs.at(row, slot) * (dp.at(row, slot) * factor - delta);
        });
      }
    };
    // With one use of the weights after the branch, ptxas would put their exponentials off until
    // then, and spill.
    if (options_.has_dropout()) {
      options_.drop(dp);
      subtract_and_multiply(options_.dropout_factor());
#pragma unroll
      for (float& gradient : dp.values) asm volatile("" : "+f"(gradient));
    } else {
      subtract_and_multiply(1.f);
    }
  }

  // `compute_dlogits` in two parts, for weights that may be stashed. With no branch between their
  // loads and `multiply`, ptxas loads them a few at a time.

  FMHA_DEVICE void subtract_delta(StepScores& dp) {
    float factor = 1.f;
    if (options_.has_dropout()) options_.drop(dp), factor = options_.dropout_factor();
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      for_each_slot(q_block, &QBlockStats::deltas, [&](int row, int slot, float delta) {
        dp.at(row, slot) = dp.at(row, slot) * factor - delta;
      });
    }
  }

  static FMHA_DEVICE void multiply(StepScores& dp, const StepScores& probs) {
#pragma unroll
    for (int index = 0; index < kLaneRows * StepScores::kSlots; ++index) {
      dp.values[index] *= probs.values[index];
    }
  }

  template <class Visit>
  FMHA_DEVICE void for_each_distance(Visit visit) const {
    options_.for_each_distance(visit);
  }

 private:
  static constexpr bool kHasChanges = changes_scores(Config::kScores);

  FMHA_DEVICE uint32_t has_large_lse(int q_block) const {
    return step_.stats()[q_block].has_large_lse;
  }

  // The high part of a large lse has cancelled a logit exactly. The change of base comes last.
  FMHA_DEVICE void subtract_lse_low(StepScores& scores, int q_block) {
#pragma unroll
    for (int half = 2 * q_block; half < 2 * q_block + 2; ++half) {
      // Times one, so that ptxas cannot work anything out before the mainloop.
      const int lane = threadIdx.x * has_large_lse(q_block) % kWarpSize;
      const int token = min(block_ * Config::kBlockM + 32 * half + lane, problem_.queries - 1);
      const int64_t index = problem_.row_index(tile_.batch, token, tile_.first_head + head_);
      const float* const lows = problem_.lse_low ? problem_.lse_low : problem_.lse;
      const float own = __int_as_float(__float_as_int(lows[index]) & (problem_.lse_low ? ~0 : 0));
#pragma unroll
      for (int slot = 8 * half; slot < 8 * half + 8; ++slot) {
        const float low = __shfl_sync(kAllLanes, own, column_of_slot(slot % 8, lane % 4));
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row)
          scores.at(row, slot) = (scores.at(row, slot) - low) * kLog2OfE;
      }
    }
  }

  // Calls `visit` with each of the lane's pairs in a band, and one statistic of its query.
  template <class Visit>
  FMHA_DEVICE void for_each_slot(int q_block, float (QBlockStats::*field)[kChunkSide],
                                 Visit visit) {
#pragma unroll
    for (int first = 16 * q_block; first < 16 * q_block + 16; first += 4) {
      const float4 four =
          reinterpret_cast<const float4*>(step_.stats()[q_block].*field)[first % 16 + quad_lane()];
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int index = 0; index < 4 * kLaneRows; ++index) {
        visit(index % 2, first + index / 2, values[index / 2]);
      }
    }
  }

  FMHA_DEVICE void mask(StepScores& scores) {
    if constexpr (Config::kHasBlockRuns) {
      options_.mask(scores);
    } else {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        if constexpr (Config::kRemembersVisibleKeys) {
#pragma unroll
          for (int slot = 0; slot < StepScores::kSlots; ++slot) {
            if (!(visible_.shares[0] >> (16 * row + slot) & 1)) scores.at(row, slot) = -INFINITY;
          }
        } else {
          keep_only(scores, row, queries_of(row));
        }
      }
    }
  }

  // From the block's first.
  FMHA_DEVICE Range queries_of(int row) const {
    const int key = tile_.first_key + step_.first_key_of_warp() + row_in_warp(row);
    return tile_.queries_of(key).from(block_ * Config::kBlockM);
  }

  const ForwardProblem& problem_;
  Step& step_;
  const Tile& tile_;
  const int block_, head_;
  const bool is_interior_;
  VisibleKeys<Config::kQBlocks>& visible_;
  StepOptions<Config, Step> options_;
};

}  // namespace fmha
