// Forward mode: the online softmax of a warp's S, and the tangent of its P.
//
// With tS = tQ K^T + Q tK^T, the tangent of a row's lse is the mean of its logits' tangents under
// P. That of P is P times their distance from this mean, and that of the output is tP V + P tV.
//
// Keys with a common offset make the mean far larger than those distances, so it must go before tP
// is rounded. Like the row max, it is that of the blocks so far. When it moves, the output's
// tangent is mended by a multiple of the output, which is accumulated beside it.
#pragma once

#include "kernels/common/tile/forward/scaled_softmax.cuh"

namespace fmha {

// A matrix and its tangent.
template <class Part>
struct Dual {
  Part primal, tangent;
};

template <class Config>
class TangentSoftmax {
 public:
  static constexpr int kKeys = Config::kBlockN;
  using Place = typename ScaledSoftmax<Config>::Place;
  using Scores = Dual<Fragment<kKeys>>;
  using Probs = Dual<PackedFragment<typename Config::Prob, kKeys>>;

  FMHA_DEVICE void start_tile(const Place& at) {
    softmax_.reset(at.is_live(kept_row()));
    softmax_.clear();
    means_[0] = means_[1] = 0.f;
  }

  // Turns a block's scores into `probs`, and makes `out` ready for their GEMMs.
  template <int kColumns>
  FMHA_DEVICE void run(const Place& at, Scores& scores, Dual<Fragment<kColumns>>& out,
                       Probs& probs) {
    find_logits(at, scores);
    RowFactors rescale;
    softmax_.set_scale(softmax_scale(at.problem, at.tile));
    softmax_.update(scores.primal, rescale);

    const float scale = at.tile.scale;
    float steps[kLaneRows];  // Of the means.
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float sums[2] = {};
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        float& tangent = scores.tangent.at(row, slot);
        tangent = fmaf(tangent, scale, -means_[row]);
        sums[slot % 2] = fmaf(scores.primal.at(row, slot), tangent, sums[slot % 2]);
      }
      steps[row] = __fdividef(quad_sum(sums[0] + sums[1]), fmaxf(softmax_.row_sum(row), FLT_MIN));
    }
#pragma unroll
    for (int index = 0; index < kLaneRows * kSlots; ++index) {
      float& tangent = scores.tangent.values[index];
      tangent = scores.primal.values[index] * (tangent - steps[index / 2 % 2]);
    }
    probs.primal.round_from(scores.primal), probs.tangent.round_from(scores.tangent);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) move_mean(out, row, steps[row], rescale.of_row[row]);
    if (Config::has(at.problem.options, kDropout))
      ForwardDropout<kKeys>::draw_and_drop(at, at.first_key(), probs.primal, probs.tangent);
  }

  // Writes the tangents of the output, from `first_column` on, and of lse. The latter is -inf for a
  // row that sees no key.
  template <int kColumns>
  FMHA_DEVICE void store(const Place& at, Dual<Fragment<kColumns>>& out, int first_column = 0) {
    const ForwardProblem& problem = at.problem;
    RowSummary summary = softmax_.summarize(softmax_scale(problem, at.tile));
    restore_nan(problem.options.retry, summary);
    const Lse of_keys = summary.lse;
    if (const float* sinks = problem.tangents.sinks) {
      // A sink's logit has no tangent, and draws the mean towards zero.
      summary.add_sink(sinks[kept_row() ? at.batch_head(1) : at.batch_head(0)]);
      float shares[kLaneRows];
      spread_rows(__expf(of_keys - summary.lse), shares);
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row)
        move_mean(out, row, means_[row] * (shares[row] - 1.f), 1.f);
    }
    summary.scale_output(problem.options.dropout.factor);
    summary.lse = {isfinite(of_keys.high) ? of_kept_row(means_) : of_keys.high};
    store_output<Config>(problem, at.tile, at.of_warp, summary, out.tangent, first_column);
  }

 private:
  static constexpr int kSlots = Fragment<kKeys>::kSlots;

  static FMHA_DEVICE float softmax_scale(const ForwardProblem& problem,
                                         const typename Config::Tile& tile) {
    return ScoreMod::factor_after<Config>(problem.options, positive_scale(tile.scale));
  }

  static FMHA_DEVICE void find_logits(const Place& at, Scores& scores) {
    const ScoreOptions& options = at.problem.options;
    const float scale = at.tile.scale;
    const bool has_mods = Config::has(options, kScoreMods);
    if (has_mods) {
      if constexpr (Config::may_have(kScoreMods)) {
        ScoreMod::Forward<Config> score_mod;
        score_mod.look_up(at, scale);
        score_mod.load(options, at.first_key());
        score_mod.apply(options, scores.primal, at.first_key(), scores.tangent);
      }
    } else if (__builtin_expect(any_lane(scale < FLT_MIN), false)) {
      scores.primal.scale_rows({sign_of_scale(scale), sign_of_scale(scale)});
    }
    const bool is_interior = any_lane(at.interior.contains(at.block));
    if (!is_interior) mask_block<Config>(at, at.first_key(), scores.primal);
    if (is_interior && !has_mods) return;
    // A hidden key's tangent may be NaN.
#pragma unroll
    for (int index = 0; index < kLaneRows * kSlots; ++index) {
      if (scores.primal.values[index] == -INFINITY) scores.tangent.values[index] = 0.f;
    }
  }

  template <int kColumns>
  FMHA_DEVICE void move_mean(Dual<Fragment<kColumns>>& out, int row, float step, float rescale) {
    means_[row] += step;
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      float &primal = out.primal.at(row, slot), &tangent = out.tangent.at(row, slot);
      tangent = fmaf(primal, -step, tangent) * rescale;
      primal *= rescale;
    }
  }

  // As for bfloat16: float16's gain of P would leave its tangent too little room.
  OnlineSoftmax<Bfloat16, true, RoundedSums::kNone> softmax_;
  float means_[kLaneRows];  // Of the logits' tangents.
};

}  // namespace fmha
