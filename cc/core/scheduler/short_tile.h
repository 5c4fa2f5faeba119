// Short calls: a tile is up to 64 rows and 64 keys of one key head, and has no mainloop. The rows
// run over the head's GQA group, and then over tokens.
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
    element_of_token = FastDivmod(elements > 1 ? queries : 1 << 30);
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

// Sequences with more rows or keys than a tile are cut into blocks. Each block of keys gives a
// partial `out`, `lse` and dQ, and each block of rows a partial dK and dV. The caller combines
// them.
struct ShortBlocks {
  static constexpr int kSide = 64;

  int of_rows, of_keys;

  explicit ShortBlocks(const ForwardProblem& problem)
      : of_rows(ceil_div(problem.queries * problem.group_heads, kSide)),
        of_keys(ceil_div(problem.keys, kSide)) {}
};

struct ShortLayout {
  static constexpr int kGroupRows = 16, kMaxGroups = ShortBlocks::kSide / kGroupRows;
  // GEMMs take 32 columns at a time, and so may read past the last row's end.
  static constexpr int kGemmColumns = 32, kMarginBytes = kGemmColumns * sizeof(float);

  // In shared memory. Rows are an odd number of 16 bytes apart, against bank conflicts.
  struct Matrix {
    int offset, stride;
    int bytes;  // Of a row in global memory.
  };

  // Its rows in global memory.
  struct Operand : Matrix {
    const char* first;
    int64_t element_bytes, partial_bytes;
    BatchSharing sharing;
    FastDivmod group_heads;
    int rows, token_rows, head_bytes;
    int log_row_lanes;  // So many lanes copy a row.
    bool is_of_keys;
  };

  // A warp's group of rows or keys. Warps with the same group share out the columns of its results.
  struct Share {
    int first_row, first_column, column_step;
  };

  // Those with the head size come first, and those that a pass lacks are at either end.
  enum { kQueryTangent, kKeyTangent, kQuery, kKey, kValue, kDout, kValueTangent = kDout, kCount };

  FastDivmod key_heads, group_heads, blocks, key_blocks;
  int tiles, row_groups, key_groups;
  Range present;
  int log_copying_warps = 0;  // So many share an operand's rows.
  int stage_bytes, stages, bytes;
  // If shared memory cannot hold whole rows, it takes so many of their bytes at a time, of only the
  // operands that the next GEMMs need. Otherwise this is 0.
  int chunk_bytes = 0;
  bool varies;
  ShortVisibility visibility;  // Unless it `varies` with the batch element.
  ShortPacking packing;
  Share of_rows[kMaxGroups], of_keys[kMaxGroups];
  Matrix probs, ds;  // After the stages.
  Operand operands[kCount] = {};

  // `dout` is null in the forward pass. `of_element` is from before `packing` changed the problem.
  ShortLayout(const ForwardProblem& problem, const void* dout, const ShortPacking& packing,
              const Visibility& of_element, int num_sms)
      : key_heads(problem.key_heads),
        group_heads(problem.group_heads),
        present{problem.tangents.query ? kQueryTangent : kQuery,
                problem.tangents.query || dout ? kCount : kDout},
        varies(problem.query_lengths.values || problem.key_lengths.values ||
               problem.first_query_positions.values),
        visibility(of_element),
        packing(packing) {
    ShortBlocks counts(problem);
    const int rows = problem.queries * problem.group_heads;
    // Smaller blocks of rows give idle SMs work. Only a backward pass would have more partials.
    const int most = dout ? 0 : num_sms / (problem.batch * problem.key_heads * counts.of_keys);
    row_groups = ceil_div(ceil_div(rows, kGroupRows), max(counts.of_rows, most));
    counts.of_rows = ceil_div(rows, row_groups * kGroupRows);
    blocks = FastDivmod(counts.of_rows * counts.of_keys), key_blocks = FastDivmod(counts.of_keys);
    tiles = problem.batch * problem.key_heads * blocks.value();
    key_groups = min(ceil_div(problem.keys, kGroupRows), kMaxGroups);
    describe_operands(problem, dout);
    const int ds_bytes = dout ? key_groups * kGroupRows * bytes_of(problem.query_type) : 0;
    place(ds_bytes);
    const int longest = max(operands[kKey].bytes, operands[kValue].bytes);
    for (int chunks = 1; bytes > kPortableSharedBytes; ++chunks) {
      chunk_bytes = ceil_div(longest, chunks * kMarginBytes) * kMarginBytes;
      place(ds_bytes);
    }
  }

  int least_warps() const { return max(row_groups, key_groups); }

  void share_among(int warps) {
    for (int warp = 0; warp < warps; ++warp) {
      const auto share = [&](int groups) -> Share {
        const int group = warp % groups;
        return {group * kGroupRows, warp / groups * kGemmColumns,
                ceil_div(warps - group, groups) * kGemmColumns};
      };
      of_rows[warp] = share(row_groups), of_keys[warp] = share(key_groups);
    }
    // Below this, working out an operand's addresses takes as long as copying it.
    constexpr int kLeastSharedBytes = 6 * 1024;
    if (warps == kMaxGroups && stage_bytes > (present.end - present.begin) * kLeastSharedBytes)
      log_copying_warps = 2;
  }

  FMHA_HOST_DEVICE ShortVisibility visibility_of(const ForwardProblem& problem, int batch) const {
    return varies ? ShortVisibility(problem.visibility(batch)) : visibility;
  }

 private:
  void describe_operands(const ForwardProblem& problem, const void* dout) {
    const auto describe = [&](int index, const void* array, int size, RowSteps steps,
                              const BatchSharing* of_keys) {
      const int row_bytes = size * bytes_of(problem.query_type);
      const int64_t tokens = of_keys ? problem.keys : problem.queries;
      operands[index] = {{0, 0, row_bytes},
                         static_cast<const char*>(array),
                         tokens * steps.token * row_bytes,
                         0,
                         of_keys ? *of_keys : BatchSharing::of(problem.batch, 1, 1),
                         of_keys ? FastDivmod(1) : group_heads,
                         (of_keys ? key_groups : row_groups) * kGroupRows,
                         steps.token,
                         steps.head * row_bytes,
                         2,
                         of_keys != nullptr};
    };
    const int group = problem.group_heads, head = problem.head_size, value = problem.value_size;
    const RowSteps of_query = {problem.query_steps.token, group + problem.query_gap};
    const RowSteps& of_key = problem.key_steps;
    const Tangents& tangents = problem.tangents;
    describe(kQuery, problem.query, head, of_query, nullptr);
    describe(kKey, problem.key, head, of_key, &problem.key_batch);
    describe(kValue, problem.value, value, of_key, &problem.value_batch);
    if (tangents.query) {
      describe(kQueryTangent, tangents.query, head, of_query, nullptr);
      describe(kKeyTangent, tangents.key, head, of_key, &problem.key_batch);
      describe(kValueTangent, tangents.value, value, of_key, &problem.value_batch);
    } else if (dout) {
      describe(kDout, dout, value, {problem.query_heads, group}, nullptr);
      operands[kDout].partial_bytes = problem.batch * operands[kDout].element_bytes;
    }
  }

  // Lays out shared memory. `ds_bytes` are those of a row of P or dS, if the pass shares them.
  void place(int ds_bytes) {
    bytes = stage_bytes = 0;
    const auto add = [&](Matrix& matrix, int rows, int row_bytes) {
      matrix.offset = bytes, matrix.stride = ceil_div(row_bytes, 32) * 32 + 16;
      bytes += rows * matrix.stride;
    };
    for (int index = present.begin; index < present.end; ++index) {
      Operand& operand = operands[index];
      if (chunk_bytes > 0 && index == kValue) bytes = 0;
      const int row_bytes = chunk_bytes > 0 ? min(operand.bytes, chunk_bytes) : operand.bytes;
      add(operand, operand.rows, row_bytes);
      operand.log_row_lanes = 2;
      while (16 << operand.log_row_lanes < min(row_bytes, 512)) ++operand.log_row_lanes;
      stage_bytes = max(stage_bytes, bytes);
    }
    // Larger tiles keep memory busy as they are, and a second stage would only cost CTAs.
    stages = stage_bytes <= 7 * 1024 * least_warps() && chunk_bytes == 0 ? 2 : 1;
    bytes = stages * stage_bytes;
    const int ds_rows = ds_bytes > 0 ? row_groups * kGroupRows : 0;
    probs.bytes = ds.bytes = ds_bytes;
    add(probs, ds_rows, ds_bytes), add(ds, ds_rows, ds_bytes);
    bytes += kMarginBytes;
  }
};

struct ShortTile {
  int index, batch, key_head;
  int block, row_block, key_block;
  int batch_head;  // The key head, counted through the batch.
  int first_row, first_key;

  FMHA_HOST_DEVICE ShortTile(int index, const ShortLayout& layout) : index(index) {
    const Divmod by_head = layout.key_heads.divmod(index);
    const Divmod by_block = layout.blocks.divmod(by_head.quotient);
    const Divmod by_keys = layout.key_blocks.divmod(by_block.remainder);
    batch = by_block.quotient, key_head = by_head.remainder;
    block = by_block.remainder, row_block = by_keys.quotient, key_block = by_keys.remainder;
    batch_head = batch * layout.key_heads.value() + key_head;
    first_row = row_block * layout.row_groups * ShortLayout::kGroupRows;
    first_key = key_block * ShortBlocks::kSide;
  }
};

}  // namespace fmha
