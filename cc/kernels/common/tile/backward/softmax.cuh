// The backward softmax of one step: from S to P, and from dP to dS.
#pragma once

#include "arch/smem_tile.cuh"
#include "kernels/common/score_mod/dropout.cuh"
#include "kernels/common/score_mod/score_mod.cuh"
#include "kernels/common/tile/backward/masks.cuh"

namespace fmha {

template <class Config, class Buffers>
class BackwardSoftmax {
 public:
  using StepScores = Fragment<Config::kBlockM>;

  FMHA_DEVICE BackwardSoftmax(const WarpStep<Config, Buffers>& step, bool is_interior,
                              BackwardMask<Config>& mask)
      : step_(step), is_interior_(is_interior), mask_(mask) {
    if constexpr (!Config::kRemembersVisibleKeys) mask = {};
  }

  FMHA_DEVICE const WarpStep<Config, Buffers>& step() const { return step_; }

  // These two need no scores, so they run under a GEMM.
  FMHA_DEVICE void look_up(const BackwardTileScheduler& scheduler) {
    score_mod_.load(step_);
    if (!is_interior_) mask_.look_up(step_, scheduler);
  }

  FMHA_DEVICE void draw_dropout() {
    if constexpr (Config::may_have(kDropout)) {
      if (has_dropout()) dropout_.draw(step_);
    }
  }

  // A lane's `QBlockStats::shifts`, by slot.
  struct Shifts {
    float values[StepScores::kSlots];
  };

  // For kernels that have the registers to read them before the QK GEMM.
  FMHA_DEVICE Shifts load_shifts() const {
    Shifts shifts;
#pragma unroll
    for (int slot = 0; slot < StepScores::kSlots; slot += 4) {
      const float4 four = load_now(four_of(slot, &QBlockStats::shifts));
      float* const values = shifts.values + slot;
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
    return shifts;
  }

  // Scores become P, in place. The mask follows the scale, which may thus have any sign.
  FMHA_DEVICE void compute_probs(StepScores& scores, const Shifts* loaded = nullptr) {
    score_mod_.apply(step_, scores);
    const float scale = ScoreMod::factor_after<Config>(step_.options(), step_.tile.scale);
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      const float factor = has_large_lse(q_block) ? scale : scale * kLog2OfE;
      for_each_slot(q_block, &QBlockStats::shifts, [&](int row, int slot, float shift) {
        scores.at(row, slot) =
            fmaf(scores.at(row, slot), factor, -(loaded ? loaded->values[slot] : shift));
      });
    }
    // The branches come after the shifts, so that those load under the QK GEMM.
    if (!Config::kHasOneBranch ||
        any_lane(!is_interior_ || has_large_lse(0) || has_large_lse(Config::kQBlocks - 1))) {
#pragma unroll
      for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
        if (any_lane(has_large_lse(q_block))) subtract_lse_low(scores, q_block);
      }
      if (!is_interior_) mask_.apply(step_, scores);
    }
#pragma unroll
    for (float& score : scores.values) score = fast_exp2(score);
    score_mod_.weigh(step_, scores);
  }

  // Dropout's factor is left for dV's epilogue.
  template <class Probs>
  FMHA_DEVICE void drop(Probs& probs) {
    if (has_dropout()) dropout_.drop(probs);
  }

  // dP (of P after dropout) becomes dS, in place. It takes P in float32: an offset common to the
  // keys would magnify P's rounding in dQ.
  FMHA_DEVICE void compute_ds(StepScores& dp, StepScores& probs) {
    compute_dlogits(dp, probs);
    differentiate_score_mod(dp);
  }

  // The two halves of `compute_ds`.

  FMHA_DEVICE void differentiate_score_mod(StepScores& dlogits) {
    score_mod_.differentiate(step_, dlogits);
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
    // With one use of P after the branch, ptxas would put its exponentials off until then, and
    // spill.
    if (has_dropout()) {
      dropout_.drop(dp);
      subtract_and_multiply(step_.options().dropout.factor);
#pragma unroll
      for (float& gradient : dp.values) asm volatile("" : "+f"(gradient));
    } else {
      subtract_and_multiply(1.f);
    }
  }

  // `compute_dlogits` in two parts, for a P that may be stashed in shared memory. With no branch
  // between its loads and `multiply`, ptxas loads it a few values at a time.

  FMHA_DEVICE void subtract_delta(StepScores& dp) {
    float factor = 1.f;
    if (has_dropout()) dropout_.drop(dp), factor = step_.options().dropout.factor;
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

 private:
  FMHA_DEVICE bool has_dropout() const { return Config::has(step_.options(), kDropout); }

  FMHA_DEVICE uint32_t has_large_lse(int q_block) const {
    return step_.buffers.stats()[q_block].has_large_lse;
  }

  // The high part of a large lse has cancelled a logit exactly. The change of base comes last.
  FMHA_DEVICE void subtract_lse_low(StepScores& scores, int q_block) {
    const ForwardProblem& problem = step_.problem.forward;
#pragma unroll
    for (int half = 2 * q_block; half < 2 * q_block + 2; ++half) {
      // Times one, so that ptxas cannot work anything out before the mainloop.
      const int lane = threadIdx.x * has_large_lse(q_block) % kWarpSize;
      const int token = min(step_.first_token() + 32 * half + lane, problem.queries - 1);
      const int64_t index =
          problem.row_index(step_.tile.batch, token, step_.tile.first_head + step_.place.head);
      const float* const lows = problem.lse_low ? problem.lse_low : problem.lse;
      float own = __int_as_float(__float_as_int(lows[index]) & (problem.lse_low ? ~0 : 0));
      if constexpr (std::is_same_v<typename Config::Element, Float16>)
        own -= step_.problem.log_prob_gain;
#pragma unroll
      for (int slot = 8 * half; slot < 8 * half + 8; ++slot) {
        const float low = __shfl_sync(kAllLanes, own, column_of_slot(slot % 8, lane % 4));
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row)
          scores.at(row, slot) = (scores.at(row, slot) - low) * kLog2OfE;
      }
    }
  }

  // One statistic of the lane's queries in four slots.
  FMHA_DEVICE const float4& four_of(int first_slot, float (QBlockStats::*field)[kChunkSide]) const {
    const float* const values = step_.buffers.stats()[first_slot / 16].*field;
    return reinterpret_cast<const float4*>(values)[first_slot % 16 + quad_lane()];
  }

  // Calls `visit` with each of the lane's pairs in a q_block, and one statistic of its query.
  template <class Visit>
  FMHA_DEVICE void for_each_slot(int q_block, float (QBlockStats::*field)[kChunkSide],
                                 Visit visit) {
#pragma unroll
    for (int first = 16 * q_block; first < 16 * q_block + 16; first += 4) {
      const float4 four = four_of(first, field);
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int index = 0; index < 4 * kLaneRows; ++index) {
        visit(index % 2, first + index / 2, values[index / 2]);
      }
    }
  }

  const WarpStep<Config, Buffers> step_;
  const bool is_interior_;
  BackwardMask<Config>& mask_;
  BackwardDropout<Config> dropout_;
  ScoreMod::Backward<Config> score_mod_;
};

}  // namespace fmha
