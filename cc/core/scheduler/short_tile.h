// Short calls: a tile is one key head of one batch element, whole. Its rows run over the head's GQA
// group, and then over tokens.
//
// A warp spends only a few hundred instructions on a tile, so the host works out all that it can.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

// Which keys a batch element's rows see, and the tokens on either side that take part.
struct ShortVisibility : Visibility {
  Range keys, tokens;

  FMHA_HOST_DEVICE explicit ShortVisibility(const Visibility& own)
      : Visibility(own), keys(own.live_keys()), tokens(own.transposed().live_keys()) {}
};

// Sequences that would fill at most half of a warp's rows share a tile: consecutive batch elements
// are then one sequence, with a block-diagonal mask.
struct ShortPacking {
  int elements = 1, batch;  // In a tile, and in the call.
  int queries, keys;        // Of an element.
  int query_rows, key_rows;
  FastDivmod element_of_token;

  // Below `least_tiles`, packing would only leave SMs idle.
  ShortPacking(const ForwardProblem& problem, int group_rows, int least_tiles)
      : batch(problem.batch),
        queries(problem.queries),
        keys(problem.keys),
        query_rows(batch * queries * problem.query_heads),
        key_rows(batch * keys * problem.key_heads) {
    const ScoreOptions& options = problem.options;
    const bool differ = problem.query_lengths.values || problem.key_lengths.values ||
                        problem.first_query_positions.values || problem.scales.values ||
                        options.has_row_masks || options.bias.values || options.dropout.seeds ||
                        problem.max_logits.values || problem.key_batch.count != batch ||
                        problem.value_batch.count != batch;
    const int most = group_rows / max(queries * problem.group_heads, keys);
    if (!differ) elements = max(min(most, batch * problem.key_heads / least_tiles), 1);
    element_of_token = FastDivmod(elements > 1 ? queries : 1 << 16);
  }

  // Makes it the problem that the kernels see.
  void apply(ForwardProblem* problem) const {
    problem->batch = ceil_div(batch, elements);
    problem->queries *= elements, problem->keys *= elements;
  }

  FMHA_HOST_DEVICE Range tokens_of(int tile_batch, bool are_keys) const {
    return {0, min(elements, batch - tile_batch * elements) * (are_keys ? keys : queries)};
  }
};

struct ShortLayout {
  static constexpr int kMaxRows = 64, kGroupRows = 16, kMaxGroups = kMaxRows / kGroupRows;
  // GEMMs take 32 columns at a time, and so may read past the last row's end.
  static constexpr int kMarginBytes = 128;

  // In shared memory. Rows are an odd number of 16 bytes apart, against bank conflicts.
  struct Matrix {
    int offset, stride;
    int bytes;  // Of a row in global memory.
  };

  // Its rows in global memory.
  struct Operand : Matrix {
    const char* first;
    int64_t element_bytes;
    BatchSharing sharing;
    FastDivmod group_heads;
    int rows, token_rows, head_bytes;
    int log_row_lanes;  // So many lanes copy a row.
    bool is_of_keys;
  };

  FastDivmod key_heads, group_heads;
  int tiles, row_groups, key_groups;
  enum { kQuery, kKey, kValue, kDout, kTangents = kDout };  // Tangents follow in the same order.
  int operand_count = 0;
  Operand operands[6];  // Within a stage.
  Matrix probs, ds;     // After the stages.
  int stage_bytes, stages, bytes = 0;
  ShortVisibility visibility;  // Unless it `varies` with the batch element.
  bool varies;
  ShortPacking packing;

  // `dout` is null in the forward pass. `of_element` is from before `packing` changed the problem.
  ShortLayout(const ForwardProblem& problem, const void* dout, const ShortPacking& packing,
              const Visibility& of_element)
      : key_heads(problem.key_heads),
        group_heads(problem.group_heads),
        tiles(problem.batch * problem.key_heads),
        row_groups(ceil_div(problem.queries * problem.group_heads, kGroupRows)),
        key_groups(ceil_div(problem.keys, kGroupRows)),
        visibility(of_element),
        varies(problem.query_lengths.values || problem.key_lengths.values ||
               problem.first_query_positions.values),
        packing(packing) {
    const auto add = [&](int groups, int columns) {
      const int row_bytes = columns * bytes_of(problem.query_type);
      const Matrix matrix = {bytes, ceil_div(row_bytes, 32) * 32 + 16, row_bytes};
      bytes += groups * kGroupRows * matrix.stride;
      return matrix;
    };
    const auto operand = [&](const void* array, int size, RowSteps steps,
                             const BatchSharing* of_keys) {
      const int groups = of_keys ? key_groups : row_groups;
      const Matrix matrix = add(groups, size);
      int log_row_lanes = 2;
      while (16 << log_row_lanes < min(matrix.bytes, 512)) ++log_row_lanes;
      const int64_t tokens = of_keys ? problem.keys : problem.queries;
      return Operand{matrix,
                     static_cast<const char*>(array),
                     tokens * steps.token * matrix.bytes,
                     of_keys ? *of_keys : BatchSharing::of(problem.batch, 1, 1),
                     of_keys ? FastDivmod(1) : group_heads,
                     groups * kGroupRows,
                     steps.token,
                     steps.head * matrix.bytes,
                     log_row_lanes,
                     of_keys != nullptr};
    };
    const int group = problem.group_heads, backward_groups = dout ? row_groups : 0;
    const auto add_inputs = [&](const void* query, const void* key, const void* value) {
      const RowSteps of_query = {problem.query_steps.token, group + problem.query_gap};
      const RowSteps& of_keys = problem.key_steps;
      operands[operand_count++] = operand(query, problem.head_size, of_query, nullptr);
      operands[operand_count++] = operand(key, problem.head_size, of_keys, &problem.key_batch);
      operands[operand_count++] = operand(value, problem.value_size, of_keys, &problem.value_batch);
    };
    add_inputs(problem.query, problem.key, problem.value);
    if (const Tangents& tangents = problem.tangents; tangents.query)
      add_inputs(tangents.query, tangents.key, tangents.value);
    if (dout) {
      operands[operand_count++] =
          operand(dout, problem.value_size, {problem.query_heads, group}, nullptr);
    }
    // Larger tiles keep memory busy as they are, and a second stage would only cost CTAs.
    stage_bytes = bytes, stages = stage_bytes <= 7 * 1024 * warps() ? 2 : 1;
    bytes *= stages;
    probs = add(backward_groups, key_groups * kGroupRows);
    ds = add(backward_groups, key_groups * kGroupRows);
    bytes += kMarginBytes;
  }

  int warps() const { return max(row_groups, key_groups); }

  FMHA_HOST_DEVICE ShortVisibility visibility_of(const ForwardProblem& problem, int batch) const {
    return varies ? ShortVisibility(problem.visibility(batch)) : visibility;
  }
};

struct ShortTile {
  int index, batch, key_head;

  FMHA_HOST_DEVICE ShortTile(int index, const ShortLayout& layout)
      : index(index),
        batch(layout.key_heads.divmod(index).quotient),
        key_head(layout.key_heads.divmod(index).remainder) {}
};

}  // namespace fmha
