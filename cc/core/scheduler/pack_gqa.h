// How query rows fill a forward tile.
//
// A tile is a few slabs of 64 rows, one for each warpgroup. Its rows run over a pack of query heads
// that share a key head, and then over tokens. Packing fills tiles when there are few queries.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "core/limits.h"

namespace fmha {

inline constexpr int kSlabRows = 64;

// A row's distance from its tile's first: in tokens, and in rows of the output.
struct TileRow {
  int token, index;
};

struct Packing {
  Divisor pack_heads, packs_per_key_head;
  int slab_tokens, tile_tokens;

  // The pack that needs the fewest tiles. Of equals the largest, whose rows lie closest in memory.
  // Unless packs are `even`, a group's last may have fewer heads than the others.
  static Packing of(int queries, int group_heads, int slabs, bool even, int slab_rows = kSlabRows) {
    const auto tiles = [&](int heads) {
      return int64_t{divide_rounding_up(group_heads, heads)} *
             divide_rounding_up(queries, slab_rows / heads * slabs);
    };
    int best = 1;
    for (int heads = 2; heads <= smaller(group_heads, slab_rows); ++heads) {
      const bool divides = group_heads % heads == 0;
      if (divides ? tiles(heads) <= tiles(best) : !even && tiles(heads) < tiles(best)) best = heads;
    }
    const int slab_tokens = slab_rows / best;
    return {Divisor(best), Divisor(divide_rounding_up(group_heads, best)), slab_tokens,
            slab_tokens * slabs};
  }

  // The rows that a slab's packs leave over get a token before every sequence.
  FMHA_HOST_DEVICE TileRow row_in_tile(int slab, int row, int query_heads) const {
    const auto [token_in_slab, head] = pack_heads.divide(row);
    const int token = slab * slab_tokens + token_in_slab;
    return {token_in_slab < slab_tokens ? token : -kMaxTokens, token * query_heads + head};
  }
};

}  // namespace fmha
