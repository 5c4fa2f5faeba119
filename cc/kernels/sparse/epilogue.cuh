// What the forward kernels do with a row's softmax once its list has ended.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/sparse/logits.cuh"

namespace fmha::sparse {

// Of `out` and `lse`. With several splits those are the partials, one split after another.
FMHA_DEVICE int64_t first_output_row(const SparseProblem& problem, const SparseTile& tile) {
  return tile.split * problem.rows() + tile.first_row(problem.attention);
}

// Adds the values' scale and the sink, and writes `lse`. `row` is the lane's `kept_row`.
FMHA_DEVICE void finish_row(const SparseProblem& problem, const SparseTile& tile, int row,
                            bool has_sequence, bool has_bad_page, RowSummary& summary,
                            bool writes_lse) {
  const ForwardProblem& attention = problem.attention;
  if (const BlockScales& scales = attention.value_scales; scales.values && !scales.is_by_row)
    summary.scale_output(scales.at(tile.element, 0, tile.key_head));
  if (row >= tile.heads) return;
  if (attention.sinks && has_sequence && tile.split == 0) {
    summary.add_sink(
        attention.sinks[int64_t{tile.element} * attention.query_heads + tile.first_head + row]);
  }
  if (has_bad_page) summary.inverse_sum = summary.lse.high = NAN;
  if (!writes_lse || quad_lane() >= kLaneRows) return;
  const int64_t index = first_output_row(problem, tile) + row;
  attention.lse[index] = summary.lse.high;
  if (attention.lse_low) attention.lse_low[index] = summary.lse.low;
}

// Gives what normalises each of the lane's rows, and clears the empty ones. All lanes call this.
template <int kColumns>
FMHA_DEVICE RowFactors output_factors(const RowSummary& summary, Fragment<kColumns>& out) {
  RowFactors factors;
  spread_rows(summary.inverse_sum, factors.of_row);
  out.clear_rows({factors.of_row[0] == 0.f, factors.of_row[1] == 0.f});
  return factors;
}

}  // namespace fmha::sparse
