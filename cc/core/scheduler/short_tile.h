// Short calls: a tile is one key head of one batch element, whole. Its rows run over the head's GQA
// group, and then over tokens.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

// A tile's matrices in shared memory. Rows are an odd number of 16 bytes apart, against bank
// conflicts.
struct ShortLayout {
  static constexpr int kMaxRows = 64, kGroupRows = 16, kMaxGroups = kMaxRows / kGroupRows;
  // GEMMs take 32 columns at a time, and so may read past the last row's end.
  static constexpr int kMarginBytes = 128;

  struct Matrix {
    int offset, stride;
    int bytes;  // Of a row in global memory.
  };

  FastDivmod key_heads, group_heads;
  int tiles, rows, row_groups, key_groups;
  Matrix query, key, value, dout;  // Within a stage.
  Matrix probs, ds;                // After the stages.
  int stage_bytes, stages, bytes;

  ShortLayout(const ForwardProblem& problem, bool is_backward)
      : key_heads(problem.key_heads),
        group_heads(problem.group_heads),
        tiles(problem.batch * problem.key_heads),
        rows(problem.queries * problem.group_heads),
        row_groups(ceil_div(rows, kGroupRows)),
        key_groups(ceil_div(problem.keys, kGroupRows)),
        bytes(0) {
    const auto add = [&](int groups, int columns) {
      const int row_bytes = columns * bytes_of(problem.query_type);
      const Matrix matrix = {bytes, ceil_div(row_bytes, 32) * 32 + 16, row_bytes};
      bytes += groups * kGroupRows * matrix.stride;
      return matrix;
    };
    const int backward_groups = is_backward ? row_groups : 0;
    query = add(row_groups, problem.head_size), key = add(key_groups, problem.head_size);
    value = add(key_groups, problem.value_size), dout = add(backward_groups, problem.value_size);
    // Larger tiles keep memory busy as they are, and a second stage would only cost CTAs.
    stage_bytes = bytes, stages = stage_bytes <= 6 * 1024 * warps() ? 2 : 1;
    bytes *= stages;
    probs = add(backward_groups, key_groups * kGroupRows);
    ds = add(backward_groups, key_groups * kGroupRows);
    bytes += kMarginBytes;
  }

  int warps() const { return max(row_groups, key_groups); }
};

struct ShortTile {
  int batch, key_head;
  Visibility visibility;

  FMHA_HOST_DEVICE ShortTile(int index, const ForwardProblem& problem, const ShortLayout& layout) {
    const Divmod place = layout.key_heads.divmod(index);
    batch = place.quotient, key_head = place.remainder;
    visibility = problem.visibility(batch);
  }
};

}  // namespace fmha
