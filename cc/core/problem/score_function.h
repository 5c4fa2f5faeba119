// A user's score function, as the kernels get it: a list of operations, and the tables that it
// reads. docs/internals/ffi.md gives the format, whose numbers must never change.
#pragma once

#include "core/mask/pair_arrays.h"

namespace fmha {

// What picks a table's column. Its row is a constant, or a value that the function computes.
enum class TableAxis { kNone, kQuery, kKey, kDistance };

struct ScoreTable {
  // Columns beyond those that tokens reach, so that a tile's padding can load without a test.
  // Distances have as many before them too.
  static constexpr int kMargin = 384;

  const uint32_t* values;
  PairShape shape;
};

struct TableGradient {
  // A reproducible sum is exact, and so the same in any order: it is so many 64-bit integers, of
  // which each takes the terms of 16 exponents.
  static constexpr int kBins = 16;

  void* sums = nullptr;  // Floats, or bins.
  PairShape shape;       // Its rows are the table's, once for each copy.
  FastDivmod copies;     // Warps add to different ones, so that they do not queue for few sums.
};

struct ScoreTables {
  static constexpr int kMaxCount = 17;  // A function's 16, and one for its rows' sums.

  ScoreTable tables[kMaxCount];
  TableGradient gradients[kMaxCount];
};

// Only the kernels that are compiled for a function have such large parameters.
template <class Params>
struct WithTables : Params {
  ScoreTables tables;
};

// What only the host reads: core/problem/score_ops.h.
struct ScoreFunction;

}  // namespace fmha
