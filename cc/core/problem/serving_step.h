// What a paged call has beside its `ForwardProblem`: tokens to append, and work for the decode
// kernel.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

// An array [batch, key heads, ...] that may lack either axis. To broadcast it, XLA would launch a
// kernel, which takes a quarter as long as a small step.
template <class T>
struct Compact {
  const T* values = nullptr;
  FastDivmod elements;
  int64_t element_stride, head_stride;

  FMHA_HOST_DEVICE const T* of(int element, int key_head = 0) const {
    return values + elements.divmod(element).remainder * element_stride + key_head * head_stride;
  }
  FMHA_HOST_DEVICE T at(int element, int key_head, int index, T absent) const {
    return values ? of(element, key_head)[index] : absent;
  }
};

// The options as the decode kernel takes them, without a row table.
struct DecodeOptions {
  Compact<float> scales;                     // In place of `ForwardProblem::scales.constant`.
  Compact<float> sinks, slopes, out_scales;  // [group heads]
  float soft_cap;
  Compact<uint8_t> mask;  // [queries, mask_keys], over each sequence's last keys.
  int mask_keys;
};

// Rotary position embedding (RoPE).
struct Rotary {
  static constexpr int kSizeMultiple = 16;

  Compact<float> cos, sin;  // [max_positions, size / 2]
  Compact<int> positions;   // [queries], unless they are the tokens' own.
  int max_positions, size;
  bool is_interleaved;
};

// New keys or values, and the pool that they go to.
struct NewTokens {
  const void* tokens = nullptr;  // [batch, queries, key heads, size], in the query's type.
  void* pool;
  float* pool_scales;  // Null unless there is one for each row.
};

struct ServingStep {
  Compact<float> key_scales, value_scales;  // For whole heads.
  // [queries]: a draft's depth in its tree, or -1. A draft sees what the mask shows it of the
  // others, and its window counts from its depth.
  Compact<int> draft_depths;

  NewTokens keys, values;
  Rotary rotary;
  const void* unrotated_query;  // With `rotary`, the problem's query is scratch.

  DecodeOptions options;
  bool decodes_all;  // Then no other attention kernel runs.
  int* scratch;      // A `DecodeScratch`, holding anything.
  int64_t scratch_words;

  // Pools that are not their results already, because they have been staged.
  struct Copy {
    void* target;
    const void* source;
    size_t bytes;
  } copies[4];

  FMHA_HOST_DEVICE bool appends() const { return keys.tokens != nullptr; }
};

// A call of the forward target.
struct ForwardCall {
  ForwardProblem problem;
  ServingStep step;
};

}  // namespace fmha
