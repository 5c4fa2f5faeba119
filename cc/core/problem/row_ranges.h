// Varlen in the backward pass: the batch is taken for one long sequence, in which each row has a
// range of its own. Short sequences then share tiles, and nothing needs planning or padding.
//
// Both ends of the ranges only rise with the row, and an empty range keeps its place in that order.
// So the key tiles that visit an M block are consecutive, which their dQ tickets rely on.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

struct RowRanges {
  struct Totals {
    int queries, keys;  // The rows up to the last offsets. Later ones have no ranges.
  };

  Totals* totals = nullptr;  // [batch]
  Range* keys_of_query;      // [batch, queries]
  Range* queries_of_key;     // [batch, keys]

  static RowRanges of(const ForwardProblem& problem, void* memory) {
    RowRanges ranges{static_cast<Totals*>(memory)};
    ranges.keys_of_query = reinterpret_cast<Range*>(ranges.totals + problem.batch);
    ranges.queries_of_key = ranges.keys_of_query + int64_t{problem.batch} * problem.queries;
    return ranges;
  }

  FMHA_HOST_DEVICE bool exist() const { return totals != nullptr; }

  // What precedes the first offsets is like a sequence without keys, and then one without queries.
  FMHA_HOST_DEVICE void fill_query(const ForwardProblem& problem, int element, int token) const {
    const Span span = problem.span_at(element, problem.query_offsets.sequence_of(element, token));
    const int row = token - span.first_query;
    keys_of_query[int64_t{element} * problem.queries + token] =
        row < 0 ? Range{} : span.visibility(problem.window).keys_of(row).from(-span.first_key);
  }

  FMHA_HOST_DEVICE void fill_key(const ForwardProblem& problem, int element, int key) const {
    const Span span = problem.span_at(element, problem.key_offsets.sequence_of(element, key));
    const int row = key - span.first_key;
    const Range queries =
        row < 0 ? Range{} : span.visibility(problem.window).transposed().keys_of(row);
    queries_of_key[int64_t{element} * problem.keys + key] = queries.from(-span.first_query);
  }
};

}  // namespace fmha
