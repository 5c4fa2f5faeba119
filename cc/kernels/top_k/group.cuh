// What the scores kernels share: a CTA's group of query rows, and the form of a score.
#pragma once

#include "kernels/common/tile/fragment.cuh"
#include "kernels/top_k/instances.h"

namespace fmha::top_k {

inline constexpr int kStepKeys = TopKProblem::kStepKeys;

// Consecutive rows of a group that have the same keys.
struct Run {
  Range rows;
  int source, keys;  // The most that one of them sees.
  Range steps;       // This CTA's.
};

// In shared memory.
class Group {
 public:
  // Later rows see more keys, so their CTAs start first.
  static FMHA_DEVICE int first_row(const TopKChunk& chunk) {
    return chunk.rows.begin + (gridDim.x - 1 - blockIdx.x) * chunk.group_rows;
  }

  // All threads call this, and then meet at a barrier.
  FMHA_DEVICE void find_rows(const Params& params) {
    const auto& [problem, chunk] = params;
    if (threadIdx.x >= chunk.group_rows) return;
    const int row = first_row(chunk) + threadIdx.x;
    TopKProblem::Row own = problem.row_at(min(row, chunk.rows.end - 1));
    if (row >= chunk.rows.end || own.visible <= problem.k) own.visible = 0;
    rows_[threadIdx.x] = own;
  }

  // A row that takes all its visible keys does not.
  FMHA_DEVICE bool needs_scores(int row) const { return rows_[row].visible > 0; }

  // Skips those in which this CTA has no step. Whole warps call it.
  template <class Visit>
  FMHA_DEVICE void for_each_run(const TopKChunk& chunk, Visit visit) const {
#pragma unroll 1
    for (int row = 0; row < chunk.group_rows;) {
      Run run = {{row, row}, rows_[row].source, 0};
#pragma unroll 1
      for (; row < chunk.group_rows && rows_[row].source == run.source; ++row)
        run.keys = max(run.keys, rows_[row].visible);
      // The shuffles tell the compiler that the loops' bounds are uniform.
      run.rows.end = row = __shfl_sync(kAllLanes, row, 0);
      run.steps = chunk.steps_of(blockIdx.y, __shfl_sync(kAllLanes, run.keys, 0));
      if (!run.steps.empty()) visit(run);
    }
  }

 private:
  TopKProblem::Row rows_[TopKChunk::kMaxGroupRows];
};

FMHA_DEVICE uint32_t* scores_of(const Params& params, int row) {
  return params.problem.scratch +
         int64_t{row - params.chunk.rows.begin} * params.problem.row_words();
}

// A query's scale goes into its weight, and the scale's sign into the query.
FMHA_DEVICE float weight_of(const TopKProblem& problem, int64_t query) {
  return problem.weights[query] * (problem.query_scales ? fabsf(problem.query_scales[query]) : 1.f);
}

FMHA_DEVICE bool is_negated(const TopKProblem& problem, int64_t query) {
  return problem.query_scales && problem.query_scales[query] < 0;
}

FMHA_DEVICE float sign_of(float scale) { return scale < 0 ? -1.f : 1.f; }

// Unlike fmaxf, this keeps NaN.
FMHA_DEVICE float relu(float value) { return value < 0 ? 0.f : value; }

// Which of four sums a lane's total 0 or 1 is. Both are of its `kept_row`.
FMHA_DEVICE int kept_sum(int index) { return (lane_index() & 2) + index; }

FMHA_DEVICE void sum_over_quad(const float (&sums)[4][kLaneRows], float (&totals)[2]) {
  const bool is_upper = kept_sum(0) > 0;
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const float lower = pair_sum(sums[index]), upper = pair_sum(sums[2 + index]);
    totals[index] =
        (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 2);
  }
}

// An integer in the order of the scores. -0 equals +0, and NaN is above everything.
FMHA_DEVICE uint32_t rank_of(float score) {
  const int bits = __float_as_int(score + 0.f);
  return isnan(score) ? ~0u : bits ^ (bits >> 31 | 0x80000000);
}

}  // namespace fmha::top_k
