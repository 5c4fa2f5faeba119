// One call of top-k attention, in which each query lists its keys.
#pragma once

#include "core/problem/serving_step.h"

namespace fmha {

// An entry `m` stands for the keys from `m * block_size` up to the next block's.
struct KeyLists {
  const int* entries;  // [batch, queries, heads, count], holding anything.
  int heads;           // The key heads, or 1 if they share their lists.
  int count;
  FastDivmod block_size;  // At most the keys.
  int blocks;             // That the keys fill.

  // A list's positions count through its entries' keys.
  FMHA_HOST_DEVICE int positions() const { return count * block_size.value(); }
};

struct SparseProblem {
  static constexpr int kMaxSplits = 32;

  ForwardProblem attention;
  KeyLists lists;
  float soft_cap;       // Or 0.
  const float* slopes;  // [batch, query heads], or null.
  int* resolved;        // Scratch for `ResolvedLists`, or null.
  float* partials;      // Scratch for `max_splits` states of every row, if that is over 1.
  int max_splits;

  FMHA_HOST_DEVICE int64_t rows() const {
    return int64_t{attention.batch} * attention.queries * attention.query_heads;
  }
  FMHA_HOST_DEVICE int list_count() const {
    return attention.batch * attention.queries * attention.key_heads;
  }
};

// The states of split lists, each as [splits, rows].
struct Partials {
  float *out, *lse, *lse_low;

  static FMHA_HOST_DEVICE Partials of(const SparseProblem& problem, int splits) {
    const int64_t rows = splits * problem.rows();
    float* const lse = problem.partials + rows * problem.attention.value_size;
    return {problem.partials, lse, lse + rows};
  }
};

// A call of the sparse forward target.
struct SparseCall {
  SparseProblem problem;
  ServingStep step;
};

// What the backward pass knows of a query row.
struct alignas(16) RowStatistics {
  float lse, lse_low;
  float delta, delta_low;  // The first rounds as dP does. The second has the rest, less dlse.
};

// The sums of dK and dV, to which every query that lists a key adds its share.
struct DkvAccum {
  static constexpr int kColumnMultiple = 32;

  // Integers add up to the same in any order. So a reproducible call first measures each row's
  // largest term, and then adds the terms again in units of 2^-30 of that.
  enum class Mode { kAdd, kMeasure, kAddIntegers };

  void* words;               // [batch, keys, key heads, columns], in float or int64.
  uint32_t* largest;         // [batch, keys, key heads, 2]: the bits of a float, for dK and for dV.
  int key_columns, columns;  // Those of dK come first. A latent has no others.
  int row_words;             // Of both arrays together.
  Mode mode;

  static int padded(int size) { return ceil_div(size, kColumnMultiple) * kColumnMultiple; }
};

// Each key head's pairs of a query and a block that it lists, in the order of the blocks.
struct PairsByBlock {
  static constexpr int kMaxHeadSize = 256;

  const int* blocks = nullptr;  // [batch, key heads, count]. They rise as unsigned numbers.
  const int* tokens;
  int count;
};

struct SparseBackwardProblem {
  SparseProblem forward;
  const void* dout;
  const float* dlse;  // Or null.
  DataType dq_type;
  void* dq;
  DataType dkv_type;
  void *dk, *dv;  // A latent has only the first.
  RowStatistics* statistics;
  DkvAccum accum;
  PairsByBlock pairs;  // With these, a kernel of its own finds dK and dV.

  FMHA_HOST_DEVICE int64_t key_rows() const {
    return int64_t{forward.attention.batch} * forward.attention.keys * forward.attention.key_heads;
  }
};

}  // namespace fmha
