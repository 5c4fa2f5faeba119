// One call of the attention forward pass, with checked sizes.
#pragma once

#include <cstdint>

#include "core/data_type.h"
#include "core/problem/head_scales.h"
#include "core/problem/score_options.h"
#include "core/problem/sequences.h"

namespace fmha {

// Finds an operand's batch element when vmap shares it along a run of the batch axes.
struct BatchSharing {
  FastDivmod inner;     // The elements in the axes after the run.
  FastDivmod with_run;  // The elements in the run and the axes after it.
  int count = 0;        // The elements that the operand holds.

  static BatchSharing of(int outer, int run, int inner) {
    return {FastDivmod(inner), FastDivmod(run * inner), outer * inner};
  }

  FMHA_HOST_DEVICE int element_for(int batch) const {
    return with_run.divmod(batch).quotient * inner.value() + inner.divmod(batch).remainder;
  }
};

// An argument that is either a constant or an array [batch] on the device.
template <class T>
struct PerElement {
  const T* values = nullptr;
  T constant{};

  FMHA_HOST_DEVICE T at(int element) const { return values ? values[element] : constant; }
};

// The rows from one token, or one head, to the next. They are further apart in a packed array.
struct RowSteps {
  int token, head;
};

// The dequantization scales of an FP8 or INT8 array, for each block of tokens.
struct BlockScales {
  const float* values = nullptr;  // [batch, blocks, heads]
  int blocks = 1, heads;
  FastDivmod block_tokens;
  int is_by_row = false;  // Then there is one for each row of a pool, and `at` is of no use.

  FMHA_HOST_DEVICE bool has_blocks() const { return blocks > 1; }

  FMHA_HOST_DEVICE int block_of(int token) const {
    return min(block_tokens.divmod(max(token, 0)).quotient, blocks - 1);
  }

  FMHA_HOST_DEVICE float at(int element, int token, int head) const {
    return values ? values[(int64_t{element} * blocks + block_of(token)) * heads + head] : 1.f;
  }
};

// Each head's largest logit. It needs every row's exact max, and not a stale one.
struct MaxLogits {
  // Under `atomic_max`, these bits are below those of any float.
  static constexpr uint32_t kNone = ~0u;

  // A block whose P sums to more than this updates the row max. By the gain of P in the softmax.
  float max_prob = 1024.f, max_prob_with_gain = 32768.f;
  float log_sum_weight = 1.f;  // At zero, the high part of a row's `Lse` is its max.
  float* values = nullptr;     // [batch, query heads]

  static MaxLogits into(float* values) { return {1.f, 32.f, 0.f, values}; }
};

// Forward mode. The results are then the tangents of `out` and `lse`.
struct Tangents {
  const void *query = nullptr, *key, *value;  // Laid out as their primals.
  const float* sinks;                         // In place of the problem's.
};

// No size is zero.
struct ForwardProblem {
  DataType input_type;  // The 16-bit type that the call works in, even if its inputs have 8 or 32.
  DataType query_type, key_type, value_type, out_type;
  int batch, queries, keys;  // With pages, `keys` is as many as a sequence's table can hold.
  int query_heads, key_heads, group_heads, head_size, value_size;

  const void* query;  // [batch, queries, query heads, head size]
  const void* key;    // [key_batch.count, keys, key heads, head size], or as many pools
  const void* value;  // [value_batch.count, keys, key heads, value size]
  void* out;          // [batch, queries, query heads, value size]
  float* lse;         // [batch, queries, query heads]
  int* scratch;       // A `PlanScratch`, holding anything.

  // Residuals for the backward pass, or null: what rounding lost of `out` and `lse`, in their
  // shapes.
  void* out_low;  // In bfloat16, beside a 16-bit output.
  float* lse_low;
  bool sums_rounded_probs;  // For `out_low`, or for a float32 output that may get a gradient.
  BatchSharing key_batch, value_batch;
  RowSteps query_steps, key_steps;  // The keys' are also the values'. Pools have their own.
  int query_gap;                    // Packed heads between one group of queries and the next.

  bool is_mla;  // Then values are the first columns of the keys.
  BlockScales query_scales, key_scales, value_scales;
  const float* out_scales;  // [batch, query heads], which divide an e4m3 output; or null.

  bool reproducible;      // Then nothing but the head sizes may decide the order of the additions.
  bool approximates_exp;  // Whether P may be a little coarser than rounding to FP8 makes it.
  Window window;
  PerElement<int> query_lengths, key_lengths, first_query_positions;
  PerElement<float> scales;
  const HeadScales* head_scales;  // [batch, key heads], of float16 copies; or null.
  const float* sinks;             // [batch, query heads], or null.
  ScoreOptions options;           // With a row table, `window` and the lengths only bound it.

  // A dense batch element is one sequence. A varlen one has both offsets. A paged one has pages,
  // and query offsets unless it is one sequence.
  FastDivmod sequences;  // In each batch element.
  Offsets query_offsets, key_offsets;
  Pages pages;

  bool is_planned;  // Without a plan, the Hopper kernels use only the first word of `scratch`.
  int parts;        // How many split-KV partials (one token's, for all heads) `scratch` can hold.

  bool needs_residuals() const { return sums_rounded_probs || lse_low || max_logits.values; }

  // FP8's second accumulator in global memory: `o_accum_slots` slots, one for each CTA.
  static constexpr int kOAccumWords = 128 * 256;  // Saved programs bring slots of this size.
  static constexpr int kMaxKeysWithoutOAccum = 256;
  float* o_accum;
  int o_accum_slots;

  MaxLogits max_logits;
  Tangents tangents;
  bool is_short;          // For kernels/short/, which need no scratch and no residuals.
  void* float16_scratch;  // With it, a float32 call tries the float16 kernels first.
  HeadsLeft heads_left;

  // Paged sequences with at most so many queries are left to the decode kernel.
  int max_decode_queries;
  // How far a row's max may lag, in base 2. Above zero, each row decides for itself when to update
  // it, and so owes no bit to the other rows of its warp.
  float row_max_slack;
  int sm_margin;  // SMs to leave free for collectives. The environment may replace it.

  FMHA_HOST_DEVICE const HeadScales& head_scales_of(int element, int key_head) const {
    return head_scales[element * key_heads + key_head];
  }
  FMHA_HOST_DEVICE float scale_of(int element, int key_head) const {
    return head_scales ? head_scales_of(element, key_head).scale : scales.at(element);
  }
  FMHA_HOST_DEVICE bool is_done(int element, int key_head) const {
    return !heads_left.contains(element * key_heads + key_head);
  }

  FMHA_HOST_DEVICE bool is_for_decode_kernel(const Span& span) const {
    return is_below(span.queries - 1, max_decode_queries);
  }

  // The scale of a paged sequence's key or value, in a pool that has one for each row.
  FMHA_HOST_DEVICE float scale_in_pool(const BlockScales& of_rows, const BatchSharing& sharing,
                                       int sequence, int key_head, int key) const {
    const int first = pages.first_row(sharing.element_for(element_of(sequence)), key_head);
    const int row = pages.row_of(first, pages.page_of(sequence, key, {0, keys}), key);
    return row == Pages::kNone ? 0.f : of_rows.values[row];
  }

  FMHA_HOST_DEVICE bool is_paged() const { return pages.table != nullptr; }
  FMHA_HOST_DEVICE bool is_dense() const { return !is_paged() && !query_offsets.values; }
  FMHA_HOST_DEVICE int sequence_count() const { return batch * sequences.value(); }
  FMHA_HOST_DEVICE int element_of(int sequence) const {
    return sequences.divmod(sequence).quotient;
  }

  // In a sequence, as far as the host knows and may take into account.
  int typical_queries() const {
    return reproducible && is_planned ? 1 : ceil_div(queries, sequences.value());
  }

  // Whether the host can tell which keys each query sees.
  bool has_known_work() const {
    return is_dense() && !options.rows && !query_lengths.values && !key_lengths.values &&
           !first_query_positions.values;
  }

  // Where it cannot, the host assumes full sequences whose queries are the last tokens.
  Visibility assumed_visibility() const {
    const bool has_position = is_dense() && !first_query_positions.values;
    return Visibility::of(queries, keys, queries, keys,
                          has_position ? first_query_positions.constant : keys - queries, window);
  }

  FMHA_HOST_DEVICE Span span_at(int element, int index) const {
    const auto range = [&](const Offsets& offsets, int tokens) {
      return offsets.values ? Range{offsets.at(element, index), offsets.at(element, index + 1)}
                            : Range{0, tokens};
    };
    const Range rows = range(query_offsets, queries);
    const Range columns = range(
        key_offsets,
        is_paged() ? clamp(pages.lengths[element * sequences.value() + index], 0, keys) : keys);
    return {rows.begin, rows.end - rows.begin, columns.begin, columns.end - columns.begin};
  }

  FMHA_HOST_DEVICE Span span_of(int sequence) const {
    const auto [element, index] = sequences.divmod(sequence);
    return span_at(element, index);
  }

  // Of a dense batch element.
  FMHA_HOST_DEVICE Visibility visibility(int element) const {
    return Visibility::of(queries, keys, query_lengths.at(element), key_lengths.at(element),
                          first_query_positions.at(element), window);
  }

  FMHA_HOST_DEVICE Visibility visibility(int sequence, const Span& span) const {
    return is_dense() ? visibility(sequence) : span.visibility(window);
  }

  // The index of a query row in `lse`, and in rows of `out`.
  FMHA_HOST_DEVICE int64_t row_index(int element, int token, int head) const {
    return (int64_t{element} * queries + token) * query_heads + head;
  }
};

}  // namespace fmha
