// Everything about one tile of the forward pass. It is worked out once and then read by loading
// and computing warps alike, so they cannot disagree about its blocks.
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

template <int kSlabs>
struct alignas(16) ForwardTile {
  // Where the sequence starts in its batch element.
  static constexpr int first_query = 0, first_key = 0;

  TilePlace place;
  Visibility visibility;
  KeyBlocks blocks;  // A count of 0 says that no tiles are left.
  int64_t first_row_index;
  float scale;
  Range interior[kSlabs];       // The blocks that hide nothing from a slab's live rows.
  int last_block_keys[kSlabs];  // A slab sees nothing of the last block beyond so many keys.

  FMHA_HOST_DEVICE bool exists() const { return blocks.count > 0; }
  FMHA_HOST_DEVICE bool starts_its_rows() const { return true; }
  FMHA_HOST_DEVICE bool ends_its_rows() const { return true; }
  static constexpr bool kMayBeSplit = false;

  FMHA_HOST_DEVICE Destination destination(const ForwardProblem& problem) const {
    return {problem.out_type, problem.out, problem.lse, problem.lse_low};
  }

  // The sinks that its results include, or null.
  FMHA_HOST_DEVICE const float* sinks(const ForwardProblem& problem) const { return problem.sinks; }

  // Past the pack's last head for rows that are left over.
  FMHA_HOST_DEVICE int head_in_pack(const ForwardProblem& problem, TileRow row) const {
    return static_cast<int>(
        smaller<uint32_t>(row.index - uint32_t(row.token) * problem.query_heads, kSlabRows));
  }

  // The query head, counted through the batch. A row that does not exist borrows another's.
  FMHA_HOST_DEVICE int batch_head(const ForwardProblem& problem, TileRow row) const {
    const int head =
        smaller(place.first_head + head_in_pack(problem, row), problem.query_heads - 1);
    return place.batch * problem.query_heads + head;
  }

  FMHA_HOST_DEVICE OutputRow output_row(const ForwardProblem& problem, TileRow row) const {
    return {is_below(place.first_token + row.token, problem.queries), first_row_index + row.index};
  }

  static FMHA_HOST_DEVICE ForwardTile at(int index, const ForwardProblem& problem,
                                         const ForwardSchedule& schedule, int block_keys) {
    ForwardTile tile{};
    const TilePlace& place = tile.place = schedule.place_of(index);
    tile.visibility = problem.visibility(place.batch);
    tile.scale = problem.scales.at(place.batch);
    tile.first_row_index = problem.row_index(place.batch, place.first_token, place.first_head);
    tile.blocks = KeyBlocks::covering(tile.keys_in_sight(schedule), block_keys);
    tile.classify_blocks(schedule, block_keys);
    return tile;
  }

 protected:
  FMHA_HOST_DEVICE Range keys_in_sight(const Packing& packing) const {
    return visibility.keys_of_any({place.first_token, place.first_token + packing.tile_tokens});
  }

  FMHA_HOST_DEVICE void classify_blocks(const Packing& packing, int block_keys) {
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int begin = place.first_token + slab * packing.slab_tokens;
      const Range rows = {begin, begin + packing.slab_tokens};
      interior[slab] = blocks.inside(visibility.keys_of_all(rows), block_keys);
      last_block_keys[slab] =
          visibility.keys_of_any(rows).end - blocks.first_key_of(blocks.count - 1, block_keys);
    }
  }
};

}  // namespace fmha
