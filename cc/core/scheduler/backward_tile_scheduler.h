// The backward tile scheduler. A tile owns some keys of one head, and goes through the M blocks of
// queries that see them, from the last to the first, for each query head of its GQA group; or
// through one split of those blocks and heads.
//
// All key tiles that an M block sees add to its dq_accum. Unless that was cleared, the first
// overwrites it, and the others wait for the first. For reproducible (deterministic) results, each
// waits for the one before, by its ticket at a semaphore. Either way a tile waits only for tiles
// that started before it, which rules out deadlock. And since those go through the blocks in the
// same direction, they are mostly ahead.
#pragma once

#include "core/mask/key_blocks.h"
#include "core/problem/backward_problem.h"
#include "core/scheduler/tile_order.h"

namespace fmha {

// One M block of one query head. The head counts from the tile's first.
struct BackwardStep {
  int block, head;
};

// Whether all tiles but a few take equally long.
inline bool has_equal_tiles(const ForwardProblem& problem) {
  const auto [left, right] = problem.window;
  return min(left, right) == Window::kUnbounded || left + right < problem.queries / 2;
}

struct BackwardTileScheduler {
  TileOrder order;
  int run_shift;
  int tile_count, whole_tiles;  // The others are parts of the `LastWave`.
  FastDivmod batch_columns, key_head_columns, token_splits, last_wave_parts;
  int column_heads, split_blocks;  // The most that a tile goes through.
  // Taking one head after another keeps tiles that share dq_accum close in time, so it stays in L2.
  // But with unequal tiles, the shorter would catch up at each head and wait for the longer.
  bool head_by_head;

  // Returns false after the tile's last step. It has no branches, since the tensor cores wait for
  // it.
  FMHA_HOST_DEVICE bool advance(BackwardStep& step, Range blocks) const {
    const bool last_block = step.block == blocks.begin, last_head = step.head + 1 == column_heads;
    const bool next_block = head_by_head | last_head, next_head = !head_by_head | last_block;
    step.block = next_block ? (last_block ? blocks.end : step.block) - 1 : step.block;
    step.head = next_head ? (last_head ? 0 : step.head + 1) : step.head;
    return !(last_block & last_head);
  }

  // Tile `n` is then the first of column `n`.
  void make_one_tile_per_column(int columns) {
    order = TileOrder(columns, 1, 1, 1), run_shift = 0, tile_count = whole_tiles = columns;
  }

  // Those of `blocks` that are in a column's token split.
  FMHA_HOST_DEVICE Range split_of(Range blocks, int column) const {
    const int first = token_splits.divmod(column).remainder * split_blocks;
    const Range share = blocks.within({first, first + split_blocks});
    return {share.begin, max(share.begin, share.end)};
  }

  // Part 0 of a tile in the last wave has its last blocks, for which others may wait.
  FMHA_HOST_DEVICE Range part_of(Range blocks, int part) const {
    const int each =
        last_wave_parts.divmod(blocks.end - blocks.begin + last_wave_parts.value() - 1).quotient;
    const int end = max(blocks.end - part * each, blocks.begin);
    return {max(end - each, blocks.begin), end};
  }

  static BackwardTileScheduler of(const BackwardProblem& problem, int block_m, int block_n,
                                  int num_sms) {
    const ForwardProblem& forward = problem.forward;
    const Splits splits = problem.splits;
    const int batch_columns = forward.key_heads * splits.columns();
    const int column_heads = forward.group_heads / splits.heads;
    const int blocks = ceil_div(forward.queries, block_m);
    const int ranks = ceil_div(forward.keys, block_n);
    const bool equal_tiles = has_equal_tiles(forward);
    // A section's columns keep the tiles of one column apart in time, and all that the GPU touches
    // in that time must fit in L2. Tiles that each wait for the one before need such a distance,
    // and so do short ones, which would all wait for the first.
    int section_columns = 1, last_columns = 1, run_shift = 0;
    if (forward.reproducible) {
      section_columns = clamp(1024 / (forward.head_size * column_heads), 4, 16);
      last_columns = equal_tiles ? 1 : columns_for_waves(1, ranks, num_sms);
    } else if (!equal_tiles) {
      section_columns = clamp<int64_t>(128 / (int64_t{blocks} * column_heads), 1, 8);
      last_columns = columns_for_waves(splits.are_summed ? 3 : 2, ranks, num_sms);
      run_shift = ranks >= 32 ? 2 : 0;
    }
    const TileOrder order(forward.batch * batch_columns, ranks, section_columns, last_columns);
    const auto [parts, first_split_tile, first_row] = splits.last_wave;
    const int whole_tiles = parts > 1 ? first_split_tile : order.tile_count();
    return {order,
            run_shift,
            whole_tiles + (order.tile_count() - whole_tiles) * parts,
            whole_tiles,
            FastDivmod(batch_columns),
            FastDivmod(splits.columns()),
            FastDivmod(splits.tokens),
            FastDivmod(parts),
            column_heads,
            ceil_div(blocks, splits.tokens),
            equal_tiles};
  }
};

struct alignas(16) BackwardTile {
  static constexpr int kWhole = -1;

  int batch, column, key_head, first_head;
  int part;       // Which partial of dK and dV it makes, or `kWhole`.
  int gap_heads;  // The K and V heads before its queries, in a packed QKV array.
  int first_key;  // Negative if no tiles are left.
  Visibility visibility;
  Range blocks;    // M block b holds the queries from b * block_m.
  Range interior;  // The blocks in which every query sees every key of the tile.
  float scale;
  float dlogits_scale;  // With a row table: multiplies what goes to dbias and to tables' gradients.
  const Range *keys_of_query, *queries_of_key;  // The batch element's `RowRanges`, or null.

  FMHA_HOST_DEVICE bool exists() const { return first_key >= 0; }
  FMHA_HOST_DEVICE bool starts_its_keys() const { return true; }
  FMHA_HOST_DEVICE bool ends_its_keys() const { return true; }
  FMHA_HOST_DEVICE BackwardStep first_step() const { return {blocks.end - 1, 0}; }
  FMHA_HOST_DEVICE BackwardStep with_m_block(BackwardStep step) const { return step; }

  // How many tiles add to an M block's dq_accum before this one does.
  FMHA_HOST_DEVICE int ticket_at(int block, int block_m, int block_n) const {
    const int row = block * block_m;
    const Range keys =
        keys_of_query ? keys_of_query[row] : visibility.keys_of_any({row, row + block_m});
    return first_key / block_n - keys.begin / block_n;
  }

  FMHA_HOST_DEVICE Range queries_of(int key) const {
    const Visibility transposed = visibility.transposed();
    // Lanes have different keys, and a branch on that would make the mainloop divergent.
    const bool is_live = transposed.is_live(key);
    const Range queries =
        queries_of_key ? queries_of_key[is_live ? key : 0] : transposed.keys_of(key);
    return {queries.begin, is_live ? queries.end : 0};
  }

  // Returns false if no tiles are left.
  FMHA_HOST_DEVICE bool locate(uint32_t index, const BackwardProblem& problem,
                               const BackwardTileScheduler& scheduler, int block_n) {
    first_key = -1;
    if (index >= static_cast<uint32_t>(scheduler.tile_count)) return false;
    part = kWhole;
    if (const int extra = index - scheduler.whole_tiles; extra >= 0) {
      const Divmod tile_and_part = scheduler.last_wave_parts.divmod(extra);
      index = scheduler.whole_tiles + tile_and_part.quotient, part = tile_and_part.remainder;
    }
    const TileOrder::Place place = scheduler.order.at(index, scheduler.run_shift);
    const Divmod batch_and_column = scheduler.batch_columns.divmod(place.column);
    batch = batch_and_column.quotient;
    column = batch_and_column.remainder;
    const Divmod head_and_split = scheduler.key_head_columns.divmod(column);
    key_head = head_and_split.quotient;
    if (scheduler.key_head_columns.value() > 1) part = head_and_split.remainder;
    first_head = scheduler.token_splits.divmod(column).quotient * scheduler.column_heads;
    gap_heads = key_head * problem.forward.query_gap;
    first_key = place.rank * block_n;
    scale = problem.forward.scale_of(batch, key_head);
    return true;
  }

  // Fills the tile in where it lies, since the warp that calls this has very few registers.
  FMHA_HOST_DEVICE void init(uint32_t index, const BackwardProblem& problem,
                             const BackwardTileScheduler& scheduler, int block_m, int block_n) {
    if (!locate(index, problem, scheduler, block_n)) return;
    visibility = problem.visibility(batch);
    keys_of_query = queries_of_key = nullptr;
    if (problem.ranges.exist()) {
      keys_of_query = problem.ranges.keys_of_query + int64_t{batch} * problem.forward.queries;
      queries_of_key = problem.ranges.queries_of_key + int64_t{batch} * problem.forward.keys;
    }

    blocks = interior = {};
    const int end_key = min(first_key + block_n, visibility.key_length);
    if (end_key <= first_key) return;
    const Range first = queries_of(first_key), last = queries_of(end_key - 1);
    if (!queries_of_key && last.end <= first.begin) return;
    blocks = scheduler.split_of({first.begin / block_m, ceil_div(last.end, block_m)}, column);
    if (index >= static_cast<uint32_t>(scheduler.whole_tiles))
      blocks = scheduler.part_of(blocks, part);
    // Unlike dead queries in the forward pass, dead keys would add to the others' results.
    if (end_key == first_key + block_n) {
      interior = KeyBlocks{}.inside({last.begin, first.end}, block_m);
    }
  }
};

}  // namespace fmha
