// Where the backward pass has work under a row table's mask.
//
// The table says which keys a query sees, but a tile needs the queries that see its keys. So a
// first kernel finds the key bounds of each M block, and notes for each tile which M blocks are
// worth looking at.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

struct alignas(16) MBlockBounds {
  KeyBounds intervals[kIntervalCount];

  FMHA_HOST_DEVICE BlockKind block_kind(Range keys) const {
    BlockKind kind = BlockKind::kHidden;
#pragma unroll 1
    for (const KeyBounds& key_bounds : intervals) kind = max(kind, key_bounds.block_kind(keys));
    return kind;
  }

  // The end of the keys before `key` that some row might see, or 0 if there are none.
  FMHA_HOST_DEVICE int end_before(int key) const {
    int end = 0;
#pragma unroll 1
    for (const KeyBounds& key_bounds : intervals) {
      if (key_bounds.any.begin < key) end = max(end, min(key_bounds.any.end, key));
    }
    return end;
  }
};

// Spans the M blocks that may see a tile. Both fields rise from zero, to which they can be cleared.
struct TileHull {
  int end, first_inverted;

  static FMHA_HOST_DEVICE TileHull of(int block) { return {block + 1, INT_MAX - block}; }
  FMHA_HOST_DEVICE Range blocks() const { return {min(INT_MAX - first_inverted, end), end}; }
};

// Scratch memory, with room for the smallest blocks and tiles of any kernel.
struct BlockBounds {
  static constexpr int kSmallest = 64;

  MBlockBounds* blocks = nullptr;  // [batch, query_blocks]
  TileHull* hulls;                 // [batch, key_tiles]
  int* dbias_semaphore;            // [batch, query heads, key_tiles]
  int query_blocks, key_tiles;

  static BlockBounds of(const ForwardProblem& problem, void* memory) {
    BlockBounds block_bounds{static_cast<MBlockBounds*>(memory)};
    block_bounds.query_blocks = ceil_div(problem.queries, kSmallest);
    block_bounds.key_tiles = ceil_div(problem.keys, kSmallest);
    const int64_t batch = problem.batch;
    block_bounds.hulls =
        reinterpret_cast<TileHull*>(block_bounds.blocks + batch * block_bounds.query_blocks);
    block_bounds.dbias_semaphore =
        reinterpret_cast<int*>(block_bounds.hulls + batch * block_bounds.key_tiles);
    return block_bounds;
  }

  // The words from `hulls` on, which must start as zeros.
  int64_t counts(const ForwardProblem& problem) const {
    return int64_t{problem.batch} * key_tiles * (2 + problem.query_heads);
  }

  FMHA_HOST_DEVICE bool exist() const { return blocks != nullptr; }
};

}  // namespace fmha
