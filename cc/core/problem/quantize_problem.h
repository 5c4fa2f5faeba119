// One call that quantizes an array to FP8 or INT8, with checked sizes.
#pragma once

#include "core/data_type.h"
#include "core/integers.h"

namespace fmha {

// Rows are [outer, tokens, heads]. They have `size` elements, a multiple of eight.
struct QuantizeProblem {
  static constexpr int kTileTokens = 128;
  static constexpr int kMaxSize = 256;  // A row fits the lanes of one warp.

  // What shares a scale. The kernel finds all but a head's, for which it would have to read twice.
  enum class Sharing { kToken, kTile, kHead };

  DataType input_type, out_type;
  Sharing sharing;
  int outer, tokens, size;
  FastDivmod heads, tiles;  // The latter in one head.

  const void* input;
  const bool* is_live;        // For each row. The others count as zeros. May be null.
  const float* offsets;       // [outer, heads, size], to subtract from live rows. May be null.
  const float* directions;    // [outer, heads, size]. May be null.
  const float* given_scales;  // [outer, heads]

  void* out;
  float* scales;    // [outer, tokens or tiles, heads]
  float* products;  // Each row's dot product with its direction, before rounding.

  int tile_count() const { return outer * tiles.value() * heads.value(); }
};

}  // namespace fmha
