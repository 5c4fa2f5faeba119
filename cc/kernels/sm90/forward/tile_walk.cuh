// A consumer's way through the announced tiles, for those that finish a tile before the next.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class TileWalk {
 public:
  using Tile = typename Config::Tile;

  FMHA_DEVICE explicit TileWalk(TileQueue<Config>& queue) : queue_(queue) {}

  // Goes to the first block of the next tile or block run. Returns false if there is none.
  FMHA_DEVICE bool next_run() {
    tile_ = &queue_.wait_for(position_);
    position_.advance();
    block_ = __shfl_sync(kAllLanes, tile_->blocks.count, 0) - 1;
    return block_ >= 0;
  }

  FMHA_DEVICE bool is_last_block() const {
    return block_ == 0 && (!Config::kHasBlockRuns || any_lane(tile_->ends_its_rows()));
  }

  // Within the tile, so not after its last.
  FMHA_DEVICE void next_block() {
    if (--block_ < 0 && Config::kHasBlockRuns) next_run();
  }

  FMHA_DEVICE const Tile& tile() const { return *tile_; }
  FMHA_DEVICE int block() const { return block_; }

 private:
  TileQueue<Config>& queue_;
  typename TileQueue<Config>::Position position_;
  const Tile* tile_;
  int block_;
};

}  // namespace fmha::sm90_forward
