// Paged KV cache errors: makes NaN of each sequence that sees a key on a page outside the pool.
//
// Loads only report that they met such a page, which may be one that no row sees. Telling which
// takes a pass over the tables, and good calls never pay for that.
#pragma once

#include <cmath>

#include "arch/warp.cuh"
#include "core/problem/forward_problem.h"

namespace fmha::merge {

FMHA_DEVICE bool sees_any(const ForwardProblem& problem, int sequence, const Span& span,
                          Range keys) {
  keys = keys.within(span.visibility(problem.window).live_keys());
  if (keys.empty() || !problem.options.rows) return !keys.empty();
  const RowInfo* const rows = problem.options.rows +
                              int64_t{problem.element_of(sequence)} * problem.queries +
                              span.first_query;
  for (int row = 0; row < span.queries; ++row) {
    for (const Range seen : rows[row].keys) {
      if (!seen.within(keys).empty()) return true;
    }
  }
  return false;
}

// A whole warp.
FMHA_DEVICE bool sees_a_bad_page(const ForwardProblem& problem, int sequence, const Span& span) {
  const Pages& pages = problem.pages;
  const int size = pages.size.value();
  bool sees = false;
  for (int entry = lane_index(); entry < ceil_div(span.keys, size) && !sees; entry += kWarpSize) {
    const int page = pages.table[int64_t{sequence} * pages.table_width + entry];
    sees = !is_below(page, pages.count) &&
           sees_any(problem, sequence, span, {entry * size, (entry + 1) * size});
  }
  return any_lane(sees);
}

// All threads of the grid. The CTA that comes last does the work, so that it overwrites the
// others'.
FMHA_DEVICE void spoil_bad_sequences(const ForwardProblem& problem, int* ctas_finished) {
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(ctas_finished, 1) == gridDim.x - 1)) return;
  __threadfence();
  const int row_chunks = problem.value_size * bytes_of(problem.out_type) / sizeof(uint4);
  for (int sequence = warp_index(); sequence < problem.sequence_count();
       sequence += blockDim.x / kWarpSize) {
    const Span span = problem.span_of(sequence);
    if (!sees_a_bad_page(problem, sequence, span)) continue;
    const int64_t begin = problem.row_index(problem.element_of(sequence), span.first_query, 0);
    const int64_t end = begin + int64_t{span.queries} * problem.query_heads;
    for (int64_t row = begin + lane_index(); row < end; row += kWarpSize) problem.lse[row] = NAN;
    for (int64_t chunk = begin * row_chunks + lane_index(); chunk < end * row_chunks;
         chunk += kWarpSize) {
      static_cast<uint4*>(problem.out)[chunk] = {~0u, ~0u, ~0u, ~0u};  // NaN in every type.
    }
  }
}

}  // namespace fmha::merge
