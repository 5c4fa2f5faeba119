// What a tile writes once its list has ended.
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

// Normalises and writes a warp's part of the tile. With `kIsPrecise` it adds the low part.
template <class Element, bool kIsPrecise, int kColumns>
FMHA_DEVICE void store_output(const SparseProblem& problem, const SparseTile& tile,
                              const RowSummary& summary, Fragment<kColumns>& out, int first_row,
                              int first_column) {
  const ForwardProblem& attention = problem.attention;
  RowFactors factors;
  spread_rows(summary.inverse_sum, factors.of_row);
  out.clear_rows({factors.of_row[0] == 0.f, factors.of_row[1] == 0.f});
  if (!kIsPrecise) out.scale_rows(factors.of_row);
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int head = first_row + row_in_warp(row);
    const int64_t first =
        (first_output_row(problem, tile) + head) * attention.value_size + first_column;
    const int columns = head < tile.heads ? attention.value_size - first_column : 0;
    if constexpr (kIsPrecise) {
      const OutputRemainder remainder(summary, row);
      if (attention.out_type == DataType::kFloat32) {
#pragma unroll
        for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot)
          out.at(row, slot) = remainder.quotient(out.at(row, slot));
        store_row(static_cast<float*>(attention.out) + first, columns, out, row);
      } else {
        store_high_and_low(static_cast<Element*>(attention.out) + first,
                           static_cast<Bfloat16*>(attention.out_low) + first, columns, out, row,
                           factors.of_row[row], remainder);
      }
    } else {
      store_row<Element>(attention.out_type, attention.out, first, columns, out, row);
    }
  }
  __syncwarp();
}

template <class Element, int kColumns>
FMHA_DEVICE void store_dq(const SparseBackwardProblem& problem, const SparseTile& tile,
                          Fragment<kColumns>& dq, int first_row, int first_column) {
  const ForwardProblem& attention = problem.forward.attention;
  // A scale that is an operand has a gradient, which needs dQ without it.
  const float factor = attention.scales.values ? 1.f : attention.scales.constant;
  dq.scale_rows({factor, factor});
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int head = opaque(first_row + row_in_warp(row));
    store_row<Element>(problem.dq_type, problem.dq,
                       (tile.first_row(attention) + head) * attention.head_size + first_column,
                       head < tile.heads ? attention.head_size - first_column : 0, dq, row);
  }
}

}  // namespace fmha::sparse
