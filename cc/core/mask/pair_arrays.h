// Arrays with a matrix for each query head: the bias and its gradient, masks, and a score
// function's tables. They are read at their own size, however they broadcast.
#pragma once

#include <cstdint>

#include "core/data_type.h"
#include "core/mask/row_info.h"

namespace fmha {

// Turns an index over some axes into one over an array that lacks a few of them.
struct AxisMap {
  static constexpr int kMaxRuns = 4;

  // Neighbouring axes that the array has.
  struct Run {
    FastDivmod inner, size;
    int stride;
  };

  Run runs[kMaxRuns];
  int run_count = 0;

  FMHA_HOST_DEVICE int at(int index) const {
    int result = 0;
#pragma unroll 1
    for (int each = 0; each < run_count; ++each) {
      const Run& run = runs[each];
      result += run.size.divmod(run.inner.divmod(index).quotient).remainder * run.stride;
    }
    return result;
  }
};

// [key heads of all batch elements, group heads, rows, columns]. Indices are clamped, so an axis of
// size 1 broadcasts.
struct PairShape {
  AxisMap key_heads;
  int group_heads, rows, columns;

  // `key_head` counts through the batch.
  FMHA_HOST_DEVICE int64_t first_of(int key_head) const {
    return int64_t{key_heads.at(key_head)} * group_heads * rows * columns;
  }

  // From the key head's first entry.
  FMHA_HOST_DEVICE int64_t row_offset(int head_in_group, int row) const {
    return (int64_t{min(head_in_group, group_heads - 1)} * rows + clamp(row, 0, rows - 1)) *
           columns;
  }
};

// In the backward pass its rows are keys, as those of the scores are. Rows are whole chunks of
// eight columns, and one chunk alone broadcasts.
struct BiasArray {
  static constexpr int kChunkColumns = 8;

  const void* values = nullptr;
  bool is_float32 = false;  // Or else of the inputs' type.
  PairShape shape;

  // Columns past the last read it again. That is how a single chunk broadcasts.
  FMHA_HOST_DEVICE uint32_t chunk_at(uint32_t first_column, int index) const {
    return min<uint32_t>(first_column / kChunkColumns + index, shape.columns / kChunkColumns - 1);
  }
};

}  // namespace fmha
