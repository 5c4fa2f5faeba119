// From scores to logits, and back to their gradients, the same way in every kernel.
#pragma once

#include "core/scheduler/sparse_tile.h"
#include "kernels/common/tile/softmax.cuh"

namespace fmha::sparse {

// A logit is `reduced(score) * factor`, where the factor is positive, as the softmax needs.
class Logits {
 public:
  FMHA_DEVICE Logits(float scale, float soft_cap) : is_capped_(soft_cap > 0.f) {
    const bool is_plain = 0x1p-100f < scale && scale < 0x1p100f;
    inner_ = is_capped_ ? __fdividef(scale, soft_cap) : is_plain ? 1.f : scale;
    factor_ = is_capped_ ? soft_cap : is_plain ? scale : 1.f;
  }

  // With a key scale for the whole head.
  static FMHA_DEVICE Logits of(const SparseProblem& problem, int element, int key_head) {
    const BlockScales& of_keys = problem.attention.key_scales;
    const float key_scale = of_keys.is_by_row ? 1.f : of_keys.at(element, 0, key_head);
    return {problem.attention.scales.at(element) * key_scale, problem.soft_cap};
  }

  static FMHA_DEVICE Logits of(const SparseBackwardProblem& problem, int element) {
    return {problem.forward.attention.scales.at(element), problem.forward.soft_cap};
  }

  FMHA_DEVICE float factor() const { return factor_; }
  FMHA_DEVICE bool keeps_scores() const { return !is_capped_ && inner_ == 1.f; }

  template <int kColumns>
  FMHA_DEVICE void reduce(Fragment<kColumns>& scores) const {
    if (keeps_scores()) return;
#pragma unroll
    for (float& score : scores.values) score *= inner_;
    if (!is_capped_) return;
#pragma unroll
    for (float& score : scores.values) score = fast_tanh(score);
  }

  // Turns a reduced score into P, and dP into dS, which lacks the scale.
  FMHA_DEVICE void differentiate(bool is_listed, const RowStatistics& row, float& score,
                                 float& dp) const {
    const float prob = fast_exp2((fmaf(score, factor_, -row.lse) - row.lse_low) * kLog2OfE);
    const float slope = is_capped_ ? fmaf(-score, score, 1.f) : 1.f;
    dp = is_listed ? prob * (dp - row.delta - row.delta_low) * slope : 0.f;
    score = is_listed ? prob : 0.f;
  }

 private:
  bool is_capped_;
  float inner_, factor_;
};

// Those of a lane's rows. A tile's spare rows have a P of zero.
FMHA_DEVICE RowStatistics statistics_of(const SparseBackwardProblem& problem,
                                        const SparseTile& tile, int row) {
  return row < tile.heads ? problem.statistics[tile.first_row(problem.forward.attention) + row]
                          : RowStatistics{INFINITY};
}

}  // namespace fmha::sparse
