// How the indexer's work is shared out: rows in chunks that fit the scratch, a chunk in groups of
// rows, and a group's keys in splits. A CTA of a scores kernel has one split of one group.
#pragma once

#include "core/problem/top_k_problem.h"

namespace fmha {

struct TopKChunk {
  static constexpr int kMaxGroupRows = 12;

  Range rows;
  int group_rows;
  FastDivmod splits;

  FMHA_HOST_DEVICE int row_count() const { return rows.end - rows.begin; }
  FMHA_HOST_DEVICE int groups() const { return ceil_div(row_count(), group_rows); }

  // Of the steps that cover `keys`, which only the device knows.
  FMHA_HOST_DEVICE Range steps_of(int split, int keys) const {
    const int steps = ceil_div(keys, TopKProblem::kStepKeys);
    const int each = splits.divmod(steps + splits.value() - 1).quotient;
    return {min(split * each, steps), min((split + 1) * each, steps)};
  }

  // As few chunks as the scratch allows, of about one size, and of whole groups if those fit.
  static int rows_for(const TopKProblem& problem, int group_rows) {
    const int64_t rows = problem.rows, most = problem.scratch_words / problem.row_words();
    const int64_t even = ceil_div(rows, ceil_div(rows, most));
    return min(min(ceil_div<int64_t>(even, group_rows) * group_rows, most), rows);
  }

  // The splits with which the last wave of CTAs ends soonest.
  static int splits_for(const TopKProblem& problem, int groups, int group_rows, int resident_ctas) {
    constexpr int kStartSteps = 8;  // What a CTA takes to load its queries and first keys.
    constexpr int kMaxWaves = 4;    // Of one group.
    // Where CTAs differ in their work, the last ones run on alone for part of a wave.
    const float tail = problem.is_causal || problem.lengths ? 0.25f : 0.f;
    const float runs = clamp(1.f * group_rows * problem.sequences / problem.tokens.value(), 1.f,
                             1.f * min(group_rows, problem.rows));
    const auto time_with = [&](int splits) {
      const int64_t waves = ceil_div<int64_t>(int64_t{groups} * splits, resident_ctas);
      return (waves + tail) * (runs * ceil_div(problem.steps(), splits) + kStartSteps);
    };
    int best = 1;
    for (int splits = 2; splits <= min(problem.steps(), kMaxWaves * resident_ctas); ++splits) {
      if (time_with(splits) < time_with(best)) best = splits;
    }
    return best;
  }
};

}  // namespace fmha
