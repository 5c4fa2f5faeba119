// Where the backward pass has work, when rows come from a table.
//
// The table says which keys a query sees, but a tile needs the queries that see its keys. So a
// first kernel sums up each block of queries, and notes for each tile which blocks are worth
// looking at.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

struct alignas(16) BlockSight {
  Sight parts[kPartCount];

  FMHA_HOST_DEVICE Cover cover(Range keys) const {
    Cover cover = Cover::kHidden;
#pragma unroll 1
    for (const Sight& sight : parts) {
      if (!sight.any.within(keys).empty()) cover = Cover::kPartial;
      if (sight.all.begin <= keys.begin && keys.end <= sight.all.end) return Cover::kFull;
    }
    return cover;
  }

  // The end of the keys before `key` that some row might see, or 0 if there are none.
  FMHA_HOST_DEVICE int end_before(int key) const {
    int end = 0;
#pragma unroll 1
    for (const Sight& sight : parts) {
      if (sight.any.begin < key) end = larger(end, smaller(sight.any.end, key));
    }
    return end;
  }
};

// Spans the blocks that may see a tile. Both fields rise from zero, to which they can be cleared.
struct TileHull {
  int end, first_inverted;

  static FMHA_HOST_DEVICE TileHull of(int block) { return {block + 1, INT_MAX - block}; }
  FMHA_HOST_DEVICE Range blocks() const { return {smaller(INT_MAX - first_inverted, end), end}; }
};

// Scratch memory, with room for the smallest blocks and tiles of any kernel.
struct BlockSights {
  static constexpr int kSmallest = 64;

  BlockSight* blocks = nullptr;  // [batch, query_blocks]
  TileHull* hulls;               // [batch, key_tiles]
  int* bias_turns;               // [batch, query heads, key_tiles]
  int query_blocks, key_tiles;

  static BlockSights of(const ForwardProblem& problem, void* memory) {
    BlockSights sights{static_cast<BlockSight*>(memory)};
    sights.query_blocks = divide_rounding_up(problem.queries, kSmallest);
    sights.key_tiles = divide_rounding_up(problem.keys, kSmallest);
    const int64_t batch = problem.batch;
    sights.hulls = reinterpret_cast<TileHull*>(sights.blocks + batch * sights.query_blocks);
    sights.bias_turns = reinterpret_cast<int*>(sights.hulls + batch * sights.key_tiles);
    return sights;
  }

  // In words of four bytes, for each key head of each batch element.
  static int64_t size(const ForwardProblem& problem) {
    static_assert(sizeof(BlockSight) == 32 && sizeof(TileHull) == 8);
    return 8 * divide_rounding_up<int64_t>(problem.queries, kSmallest) +
           (2 + problem.group_heads) * divide_rounding_up<int64_t>(problem.keys, kSmallest);
  }

  // The words from `hulls` on, which must start as zeros.
  int64_t counts(const ForwardProblem& problem) const {
    return int64_t{problem.batch} * key_tiles * (2 + problem.query_heads);
  }

  FMHA_HOST_DEVICE bool exist() const { return blocks != nullptr; }
};

}  // namespace fmha
