// The least scratch that each call needs, in words of four bytes. jax_fmha/_ffi/scratch.py is the
// other side, and a test compares the two.
//
// Exported programs bring the sizes of the release that saved them, so none of these may grow. A
// kernel may use more where it finds more. Sizes are for one element of the axes that XLA
// partitions, whose shares are pooled.
#pragma once

#include <utility>

#include "core/problem/float16_copies.h"
#include "core/scheduler/decode_schedule.h"
#include "core/scheduler/split_kv_plan.h"

namespace fmha::scratch {

// A `PlanScratch`.
inline int64_t forward_words(int64_t sequences, int64_t parts, int64_t group_heads,
                             int64_t value_size) {
  static_assert(sizeof(PlanHeader) == 32 && sizeof(PlanEntry) == 32 && sizeof(SplitToken) == 16);
  return 8 * (1 + sequences + PlanEntry::kEndMarks) + parts * (4 + group_heads * (value_size + 2));
}

// The parts that `FixedSplits` may need, if a sequence has from `min_queries` to `max_queries`.
inline int64_t fixed_split_parts(int64_t sequences, int min_queries, int max_queries, int keys,
                                 int group_heads) {
  if (FixedSplits::count(min_queries, keys, group_heads) == 1) return 0;
  return sequences * min<int64_t>(FixedSplits::max_parts(group_heads),
                                  int64_t{max_queries} * (keys / FixedSplits::kMinKeys));
}

// A `DecodeScratch` with room for one CTA. With less than all need, fewer run.
inline int64_t decode_words(int64_t rows, int keys, int value_size, bool reproducible) {
  return DecodeScratch::kMaxCtas +
         DecodeScratch::cta_splits(keys, reproducible) * rows * (value_size + 2);
}

inline constexpr int64_t kOAccumSlotWords = ForwardProblem::kOAccumWords;

// A `BackwardScratch`. Each q_block also brings its semaphore, and a share of the tile counter.
inline int64_t dq_accum_words(int64_t shared, int queries, int64_t group_heads, int head_size) {
  static_assert(sizeof(QBlockStats) == 528);
  const int64_t q_blocks = shared * group_heads * BackwardScratch::q_blocks_for(queries);
  return q_blocks *
         (ceil_div(head_size, kChunkSide) * kChunkElements + sizeof(QBlockStats) / 4 + 2);
}

// `BlockBounds`.
inline int64_t block_bounds_words(int64_t shared, int64_t queries, int64_t keys,
                                  int64_t group_heads) {
  static_assert(sizeof(MBlockBounds) == 32 && sizeof(TileHull) == 8);
  constexpr int64_t kSide = BlockBounds::kSmallest;
  return shared * (8 * ceil_div(queries, kSide) + (2 + group_heads) * ceil_div(keys, kSide));
}

// `BlockLists`: the tiles, and the words for each. Backward lists have room for the smallest M
// blocks.
inline std::pair<int64_t, int64_t> block_lists_shape(int queries, int keys, bool is_backward) {
  static_assert(sizeof(ListedBlock) == 8 && sizeof(ListHeader) == 8);
  constexpr int kSide = MaskBits::kBlockSide;
  if (is_backward)
    return {ceil_div(keys, kSide), 2 * (ceil_div(queries, BlockBounds::kSmallest) + 1)};
  return {ceil_div(queries, kSide), 2 * (ceil_div(keys, kSide) + 1)};
}

// `RowRanges`.
inline int64_t row_ranges_words(int64_t shared, int64_t queries, int64_t keys) {
  return shared * (1 + queries + keys) * 2;
}

// `BackwardProblem::dkv_partials`.
inline int64_t dkv_partials_words(int64_t shared, int64_t keys, int64_t partials, int64_t head_size,
                                  int64_t value_size) {
  return shared * keys * partials * (head_size + value_size);
}

// `Float16Copies`. `elements` are those of all the arrays that are copied. `head_sizes` is that of
// key plus value.
inline int64_t float16_words(int64_t shared, int64_t elements, int64_t queries, int64_t keys,
                             int64_t group_heads, int64_t head_sizes) {
  static_assert(sizeof(HeadScales) == 32 && sizeof(RowNorms) == 40);
  constexpr int64_t kBits = LiveTokens::kWordBits;
  const int64_t live = group_heads * ceil_div(queries, kBits) + 2 * ceil_div(keys, kBits);
  return elements / 2 + shared * (8 + 10 * Float16Copies::kArrays + 2 * head_sizes + live) + 2;
}

// One of the `ResolvedLists`.
inline int64_t resolved_list_words(int64_t positions) { return 2 + positions; }

// One split's `Partials`.
inline int64_t list_partial_words(int64_t rows, int64_t value_size) {
  return rows * (value_size + 2);
}

// A key's row of `DkvAccum`.
inline int dkv_accum_row_words(int columns, bool reproducible) {
  return reproducible ? 2 * (columns + 1) : columns;
}

}  // namespace fmha::scratch
