// One call of the indexer, which finds each query's best keys, with checked sizes.
#pragma once

#include <cstdint>

#include "core/data_type.h"
#include "core/integers.h"
#include "core/problem/sequences.h"

namespace fmha {

// Query rows are [pools, shared, tokens], and are counted flat. An element is a pool's and one
// index along `shared`. Without pages, a pool is one sequence's keys.
struct TopKProblem {
  static constexpr int kMaxSize = 128;
  static constexpr int kStepKeys = 64;  // Scored at once. Rows of scores hold whole steps.

  struct Row {
    int source;   // Rows with the same one have the same keys: a pool, or with pages a sequence.
    int visible;  // So many of the first keys.
  };

  DataType query_type, key_type;
  int rows, heads, size, k;
  int keys;       // The most that a sequence has.
  int pool_rows;  // Of keys.
  int sequences;  // Of an element.
  FastDivmod tokens, shared, pool_sequences;
  bool is_causal;
  int first_query_position;

  const void *query, *key;    // [rows, heads, size], [pools, pool_rows, size]
  const float* weights;       // [rows, heads]
  const float* query_scales;  // [rows, heads]. May be null.
  const float* key_scales;    // [pools, pool_rows]. May be null.
  const int* lengths;         // [elements, sequences]. May be null without pages.
  const int* positions;       // [elements], in place of `first_query_position`. May be null.
  Offsets offsets;
  Pages pages;  // Only its table and its sizes.

  int* out;  // [rows, k]
  uint32_t* scratch;
  int64_t scratch_words;

  FMHA_HOST_DEVICE bool is_paged() const { return pages.table != nullptr; }
  FMHA_HOST_DEVICE int steps() const { return ceil_div(keys, kStepKeys); }
  FMHA_HOST_DEVICE int row_words() const { return steps() * kStepKeys; }

  FMHA_HOST_DEVICE Row row_at(int row) const {
    const auto [element, token] = tokens.divmod(row);
    int sequence = element * sequences, end = tokens.value();
    if (offsets.values) {
      if (token < offsets.first(element) || token >= offsets.total(element)) return {sequence, 0};
      const int own = offsets.sequence_of(element, token);
      sequence += own, end = offsets.at(element, own + 1);
    }
    const int length = lengths ? clamp(lengths[sequence], 0, keys) : keys;
    const int64_t first = is_paged()  ? length - end
                          : positions ? positions[element]
                                      : first_query_position;
    return {is_paged() ? sequence : shared.divmod(element).quotient,
            is_causal ? static_cast<int>(clamp<int64_t>(first + token + 1, 0, length)) : length};
  }

  // Where a source's pool starts, in rows of keys.
  FMHA_HOST_DEVICE int64_t first_pool_row(int source) const {
    return int64_t{is_paged() ? pool_sequences.divmod(source).quotient : source} * pool_rows;
  }

  // A key's row in its pool. It is `Pages::kNone` from `end` on, and on a page outside the pool.
  FMHA_HOST_DEVICE int pool_row_of(int source, int key, int end) const {
    if (!is_paged()) return key < end ? key : Pages::kNone;
    const int row = pages.row_of(0, pages.page_of(source, key, {0, end}), key);
    return key < end ? row : Pages::kNone;
  }
};

}  // namespace fmha
