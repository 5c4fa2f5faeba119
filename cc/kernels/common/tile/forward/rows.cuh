// The two rows of a tile that a lane holds.
#pragma once

#include "core/scheduler/masked_forward_tile.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

template <class Tile>
struct LaneRows {
  const ForwardProblem& problem;
  const Tile& tile;
  const TileRow* of_warp;

  FMHA_DEVICE TileRow at(int row) const {
    // Three consumers with a row table have no register to keep this address in.
    constexpr bool kIsTight = std::is_same_v<Tile, MaskedForwardTile<3>>;
    return of_warp[kIsTight ? opaque(threadIdx.x) % kWarpSize / 4 + 8 * row : row_in_warp(row)];
  }
  FMHA_DEVICE int token_of(int row) const { return tile.place.first_token + at(row).token; }
  FMHA_DEVICE int batch_head(int row) const { return tile.batch_head(problem, at(row)); }
  FMHA_DEVICE bool is_live(int row) const { return tile.visibility.is_live(token_of(row)); }
  FMHA_DEVICE const RowInfo& info_of(int row) const { return tile.info_of(token_of(row)); }

  // From the key head's first entry.
  FMHA_DEVICE int64_t offset_in(const PairShape& shape, int row) const {
    return shape.row_offset(tile.head_in_group(problem, at(row)), tile.first_query + token_of(row));
  }
};

}  // namespace fmha
