// Pack-GQA: how query rows fill a forward tile.
//
// A tile is a few wg_tiles of 64 rows, one for each warpgroup. Its rows run over a pack of query
// heads that share a key head, and then over tokens. Packing fills tiles when there are few
// queries.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "core/limits.h"

namespace fmha {

inline constexpr int kWgTileRows = 64;

// A row's distance from its tile's first: in tokens, and in rows of the output.
struct TileRow {
  int token, index;
};

struct PackGQA {
  FastDivmod pack_heads, packs_per_key_head;
  int wg_tile_tokens, tile_tokens;

  // The pack that needs the fewest tiles. Of equals the largest, whose rows lie closest in memory.
  // Unless packs are `even`, a group's last may have fewer heads than the others.
  static PackGQA of(int queries, int group_heads, int wg_tiles, bool even,
                    int wg_tile_rows = kWgTileRows) {
    const auto tiles = [&](int heads) {
      return int64_t{ceil_div(group_heads, heads)} *
             ceil_div(queries, wg_tile_rows / heads * wg_tiles);
    };
    int best = 1;
    for (int heads = 2; heads <= min(group_heads, wg_tile_rows); ++heads) {
      const bool divides = group_heads % heads == 0;
      if (divides ? tiles(heads) <= tiles(best) : !even && tiles(heads) < tiles(best)) best = heads;
    }
    const int wg_tile_tokens = wg_tile_rows / best;
    return {FastDivmod(best), FastDivmod(ceil_div(group_heads, best)), wg_tile_tokens,
            wg_tile_tokens * wg_tiles};
  }

  static PackGQA unpacked(int group_heads, int wg_tiles) {
    return {FastDivmod(1), FastDivmod(group_heads), kWgTileRows, kWgTileRows * wg_tiles};
  }

  // The rows that a wg_tile's packs leave over get a token before every sequence.
  FMHA_HOST_DEVICE TileRow row_in_tile(int wg_tile, int row, int query_heads) const {
    const auto [token_in_wg_tile, head] = pack_heads.divmod(row);
    const int token = wg_tile * wg_tile_tokens + token_in_wg_tile;
    return {token_in_wg_tile < wg_tile_tokens ? token : -kMaxTokens, token * query_heads + head};
  }
};

}  // namespace fmha
