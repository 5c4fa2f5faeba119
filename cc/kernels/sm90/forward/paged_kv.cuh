// Loads a tile's keys or values from a paged KV cache, with a whole warp.
//
// A block that is all live goes through TMA, if pages can be cut into boxes. Any other is gathered
// row by row, with zeros for dead tokens. Both ways, a page outside the pool reads as zeros.
#pragma once

#include "arch/gather.cuh"
#include "arch/tma.cuh"
#include "core/problem/forward_problem.h"

namespace fmha::sm90_forward {

struct Pool {
  const void* data;
  const CUtensorMap& map;
  int index;  // Among those that vmap stacked.
  int size, first_column;
};

// What a `PageLoader` does beside loading.
struct PageDuties {
  bool reports_bad_pages;
  bool prefetches;  // Into L2, while it waits for a buffer that comes free only just in time.
};

// Every lane arrives at a buffer's barrier. The page table is read a block ahead: the warp has
// little time to spare, and its latency would add to each block's.
// A block's columns fill `kParts` buffers.
template <class Block, class Tile, const PageDuties& kDuties, int kParts>
class PageLoader {
 public:
  FMHA_DEVICE PageLoader(const Pages& pages, const Pool& pool, const Tile& tile)
      : pages_(pages), pool_(pool), tile_(tile) {}

  // With each block's index, `before` is called ahead of its lookups, `acquire` gives the barrier
  // for its loads, and `after` follows them. `gather_more` gets the rows of a block that is
  // gathered. A `Block` is the start of a buffer.
  template <class Buffer, int kStages, class Before, class Acquire, class GatherMore, class After>
  FMHA_DEVICE void run(Buffer (&buffers)[kStages], PipelineState<kStages>& state, Before before,
                       Acquire acquire, GatherMore gather_more, After after) {
    const bool has_boxes = pages_.box_rows > 1;
    int block = __shfl_sync(kAllLanes, tile_.blocks.count - 1, 0);
    int first_key = tile_.blocks.first_key_of(block, Block::kRows);
    const auto look_up = [&](int key) { has_boxes ? look_up_boxes(key) : look_up_rows(key); };
    look_up(first_key);
    const int first_row = pages_.first_row(pool_.index, tile_.place.key_head);
    bool saw_bad_page = false;
#pragma unroll 1
    for (; block >= 0; after(), --block, first_key -= Block::kRows, state.advance()) {
      before(block);
      const auto in_parts = [&](auto load) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          if (part > 0) after(), state.advance();
          load(reinterpret_cast<Block&>(buffers[state.stage()]),
               pool_.first_column + part * Block::kColumns);
        }
      };
      const Range live = tile_.live_keys.from(first_key);
      if (has_boxes && !any_lane(live.begin > 0 || live.end < Block::kRows)) {
        BoxOrigin origin = own_box(first_key);
        saw_bad_page |= origin.batch == Pages::kNone;
        look_up_boxes(first_key - Block::kRows);
        in_parts([&](Block& target, int column) {
          origin.column = column;
          if (kDuties.prefetches && box_row() < Block::kRows)
            tma_prefetch_tile<Block>(pool_.map, origin);
          load_boxes(target, origin, acquire(block));
        });
        continue;
      }
      if (has_boxes) look_up_rows(first_key);
      int rows[kLaneKeys];
#pragma unroll
      for (int each = 0; each < kLaneKeys; ++each) {
        const int row = pages_.row_of(first_row, page_[each], first_key + gathered_row(each));
        const bool is_live = live.contains(gathered_row(each));
        rows[each] = is_live ? row : Pages::kNone;
        saw_bad_page |= is_live && row == Pages::kNone;
      }
      if (!kIsNarrow) look_up(first_key - Block::kRows);
      in_parts([&](Block& target, int column) {
        if (kDuties.prefetches) prefetch_rows(rows, column);
        Barrier& full = acquire(block);
        gather_rows(target, pool_.data, pool_.size, column, rows);
        gather_more(rows);
        arrive_after_gathers(full);
      });
      if (kIsNarrow) look_up(first_key - Block::kRows);
    }
    if (kDuties.reports_bad_pages && saw_bad_page) *pages_.saw_bad_page = true;
    __syncwarp();
  }

 private:
  // If so, registers are too few for the pages of two blocks.
  static constexpr bool kIsNarrow = Block::kAtoms == 1;
  static constexpr int kLaneKeys = Block::kRows / kWarpSize;
  static_assert(Block::kRows % kWarpSize == 0 && Block::kRows % Pages::kMaxBoxRows == 0);

  FMHA_DEVICE int box_row() const { return lane_index() * pages_.box_rows; }

  FMHA_DEVICE void look_up_boxes(int first_key) {
    page_[0] = pages_.page_of(tile_.sequence, first_key + min(box_row(), Block::kRows - 1),
                              tile_.live_keys);
  }

  FMHA_DEVICE void look_up_rows(int first_key) {
#pragma unroll
    for (int each = 0; each < kLaneKeys; ++each) {
      page_[each] = pages_.page_of(tile_.sequence, first_key + gathered_row(each), tile_.live_keys);
    }
  }

  FMHA_DEVICE void prefetch_rows(const int (&rows)[kLaneKeys], int first_column) const {
#pragma unroll
    for (int index = 0; index < kLaneKeys * Block::kAtoms; ++index) {
      const int row = rows[index / Block::kAtoms];
      const int column = first_column + index % Block::kAtoms * SwizzleAtom::kColumns;
      if (row >= 0 && column < pool_.size)
        prefetch_line(
            row_address(static_cast<const char*>(pool_.data) + 2 * column, row, 2 * pool_.size));
    }
  }

  FMHA_DEVICE BoxOrigin own_box(int first_key) const {
    return {pages_.in_all_pools(pool_.index, page_[0]), pages_.slot_of(first_key + box_row()),
            tile_.place.key_head};
  }

  FMHA_DEVICE void load_boxes(Block& target, BoxOrigin origin, Barrier& full) const {
    const auto hint = tile_.reads_alone ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    full.arrive_and_expect_tx(sizeof(Block) / kWarpSize);
    __syncwarp();
    if (box_row() < Block::kRows) load_box(target, box_row(), pool_.map, origin, hint, full);
    __syncwarp();
  }

  const Pages& pages_;
  const Pool pool_;
  const Tile& tile_;
  int page_[kLaneKeys];
};

}  // namespace fmha::sm90_forward
