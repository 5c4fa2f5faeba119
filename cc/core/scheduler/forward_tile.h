// Everything about one tile of the forward pass. It is worked out once and then read by producer
// and consumer warps alike, so they cannot disagree about its blocks.
#pragma once

#include "core/mask/key_blocks.h"
#include "core/scheduler/dense_tile_scheduler.h"

namespace fmha {

struct Destination {
  DataType type;
  void* out;
  float *lse, *lse_low;  // The second may be null.
};

struct OutputRow {
  bool exists;
  int64_t index;
};

template <int kWgTiles>
struct alignas(16) ForwardTile {
  // Where the sequence starts in its batch element.
  static constexpr int first_query = 0, first_key = 0;

  TilePlace place;
  Visibility visibility;
  KeyBlocks blocks;  // A count of 0 says that no tiles are left.
  int64_t first_row_index;
  float scale;
  Range interior[kWgTiles];       // The blocks that hide nothing from a wg_tile's live rows.
  int last_block_keys[kWgTiles];  // A wg_tile sees only so many keys of the last block.

  FMHA_HOST_DEVICE bool exists() const { return blocks.count > 0; }
  FMHA_HOST_DEVICE bool starts_its_rows() const { return true; }
  FMHA_HOST_DEVICE bool ends_its_rows() const { return true; }
  static constexpr bool kMayBeSplit = false;

  FMHA_HOST_DEVICE int first_key_of(int block, int block_n) const {
    return blocks.first_key_of(block, block_n);
  }

  FMHA_HOST_DEVICE Destination destination(const ForwardProblem& problem) const {
    return {problem.out_type, problem.out, problem.lse, problem.lse_low};
  }

  // The sinks that its results include, or null.
  FMHA_HOST_DEVICE const float* sinks(const ForwardProblem& problem) const { return problem.sinks; }

  // Past the pack's last head for rows that are left over.
  FMHA_HOST_DEVICE int head_in_pack(const ForwardProblem& problem, TileRow row) const {
    return static_cast<int>(
        min<uint32_t>(row.index - uint32_t(row.token) * problem.query_heads, kWgTileRows));
  }

  // The query head, counted through the batch. A row that does not exist borrows another's.
  FMHA_HOST_DEVICE int batch_head(const ForwardProblem& problem, TileRow row) const {
    const int head = min(place.first_head + head_in_pack(problem, row), problem.query_heads - 1);
    return place.batch * problem.query_heads + head;
  }

  FMHA_HOST_DEVICE OutputRow output_row(const ForwardProblem& problem, TileRow row) const {
    return {is_below(place.first_token + row.token, problem.queries), first_row_index + row.index};
  }

  static FMHA_HOST_DEVICE ForwardTile at(int index, const ForwardProblem& problem,
                                         const DenseTileScheduler& scheduler, int block_n) {
    ForwardTile tile{};
    const TilePlace& place = tile.place = scheduler.place_of(index);
    tile.visibility = problem.visibility(place.batch);
    tile.scale = problem.scale_of(place.batch, place.key_head);
    tile.first_row_index = problem.row_index(place.batch, place.first_token, place.first_head);
    tile.blocks = KeyBlocks::covering(tile.visible_keys(scheduler), block_n);
    tile.classify_blocks(scheduler, block_n);
    return tile;
  }

 protected:
  FMHA_HOST_DEVICE Range visible_keys(const PackGQA& pack_gqa) const {
    return visibility.keys_of_any({place.first_token, place.first_token + pack_gqa.tile_tokens});
  }

  FMHA_HOST_DEVICE void classify_blocks(const PackGQA& pack_gqa, int block_n) {
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      const int begin = place.first_token + wg_tile * pack_gqa.wg_tile_tokens;
      const Range rows = {begin, begin + pack_gqa.wg_tile_tokens};
      interior[wg_tile] = blocks.inside(visibility.keys_of_all(rows), block_n);
      last_block_keys[wg_tile] =
          visibility.keys_of_any(rows).end - blocks.first_key_of(blocks.count - 1, block_n);
    }
  }
};

}  // namespace fmha
