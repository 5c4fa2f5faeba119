// One stretch of a backward tile whose rows come from a table. A tile is announced once for each.
//
// The tiles that visit a block of queries need not be consecutive here. So whichever comes first
// overwrites the block's sums, unless they were cleared. For sums that repeat, each looks for the
// visitor before it.
#pragma once

#include "core/mask/block_runs.h"
#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha {

template <int kBlockQueries, int kTileKeys>
struct MaskedBackwardTile : BackwardTile {
  bool is_first, is_last;  // Among the tile's stretches.
  Range left;              // The blocks for later ones.
  uint32_t ordinal;        // How many tiles its block of threads had before.
  int first_in_group;      // Its first head.
  Range live_keys;
  const RowFacts* rows;  // The batch element's, as are the next two.
  const int* key_segments;
  const BlockSight* sights;
  const uint8_t* cells;                                 // The key head's, as are the next three.
  int64_t first_word, first_bias, first_bias_gradient;  // In their arrays.
  // Tiles that add to the same part of the bias's gradient take turns, if sums must repeat.
  int* bias_turns;
  int bias_turn;

  FMHA_HOST_DEVICE bool starts_its_keys() const { return is_first; }
  FMHA_HOST_DEVICE bool ends_its_keys() const { return is_last; }
  FMHA_HOST_DEVICE int rank() const { return static_cast<uint32_t>(first_key) / kTileKeys; }

  // Fills in all but the stretch. `left` may end with hidden blocks.
  FMHA_HOST_DEVICE void become(uint32_t index, const BackwardProblem& problem,
                               const BackwardSchedule& schedule) {
    if (!take_place(index, problem, schedule, kTileKeys)) return;
    const ForwardProblem& forward = problem.forward;
    const ScoreOptions& options = forward.options;
    left = schedule.share_of(
        problem.sights.hulls[int64_t{batch} * problem.sights.key_tiles + rank()].blocks(), column);
    visibility = problem.bounds(batch);
    live_keys = visibility.live_keys();
    first_in_group = first_head - key_head * forward.group_heads;
    rows = options.rows + int64_t{batch} * forward.queries;
    key_segments = options.key_segments + int64_t{batch} * forward.keys;
    sights = problem.sights.blocks + int64_t{batch} * problem.sights.query_blocks;

    const int batch_key_head = batch * forward.key_heads + key_head;
    cells = options.mask.cells + options.mask.cell_shape.first_of(batch_key_head);
    first_word = options.mask.word_shape.first_of(batch_key_head);
    first_bias = options.bias.shape.first_of(batch_key_head);
    first_bias_gradient = problem.bias_gradient.shape.first_of(batch_key_head);
    bias_turns = nullptr;
    if (forward.reproducible && problem.bias_gradient.values) {
      find_bias_turn(problem, batch_key_head);
    }
  }

  // Of a block of queries and the tile of this column that starts at `key`.
  FMHA_HOST_DEVICE Cover cover(const ForwardProblem& problem, int block, int key) const {
    const Range keys = {key, key + kTileKeys};
    const Cover cover = sights[block].cover(keys);
    if (cover == Cover::kHidden || !problem.options.mask.words) return cover;
    // In a ragged batch, the rows of a block have the mask at different keys.
    if (!problem.is_dense()) return Cover::kPartial;
    const Range tokens = {block * kBlockQueries, (block + 1) * kBlockQueries};
    return smaller(cover, problem.options.mask.cover(cells, tokens, keys));
  }

  // One more than the rank of the last tile before this that visits `block`, or 0 if none does.
  FMHA_HOST_DEVICE int turn_at(const ForwardProblem& problem, int block) const {
#pragma unroll 1
    for (int key = first_key;;) {
      const int end = sights[block].end_before(key);
      if (end == 0) return 0;
      key = (end - 1) & -kTileKeys;
      if (cover(problem, block, key) != Cover::kHidden) return key / kTileKeys + 1;
    }
  }

 private:
  // Where sums must repeat, tokens are not shared out.
  FMHA_HOST_DEVICE void find_bias_turn(const BackwardProblem& problem, int batch_key_head) {
    const BiasGradient& gradient = problem.bias_gradient;
    const int split = column - key_head * problem.splits.heads;
    int64_t part = gradient.shape.key_heads.at(batch_key_head);
    bias_turn = gradient.sharers.at(batch_key_head);
    if (gradient.shape.group_heads == 1) {
      bias_turn = bias_turn * problem.splits.heads + split;
    } else {
      part = part * problem.splits.heads + split;
    }
    bias_turns = problem.sights.bias_turns + part * problem.sights.key_tiles + rank();
  }
};

}  // namespace fmha
