// A consumer warp's way through a tile's block list, from the last block to the first.
//
// Entries load two blocks ahead and bits one, so that neither is ever waited for. All lanes call
// all of this, and `start` and `advance` under the block's QK GEMM.
#pragma once

#include "kernels/common/tile/forward/masks.cuh"

namespace fmha {

class ListReader {
 public:
  template <class Tile>
  FMHA_DEVICE void start(const LaneRows<Tile>& rows, int block) {
    next_ = rows.tile.last;
    list_ = rows.tile.list;
    read_ahead(block - 1);
    load_bits(rows);
    if (any_lane(next_.bits_row == ListedBlock::kInterior)) {
      visible_[0] = visible_[1] = 0;  // Or they would hold registers through the whole loop.
      advance<false>(rows, block);
    } else {
      advance<true>(rows, block);
    }
  }

  template <bool kMasked, class Tile>
  FMHA_DEVICE void advance(const LaneRows<Tile>& rows, int block) {
    first_key_ = next_.block * kKeys;
    if constexpr (kMasked) {
      if (any_lane(next_.bits_row < 0)) shares_ = under_row_masks(rows);
      visible_[0] = lane_bits(shares_.words[0]), visible_[1] = lane_bits(shares_.words[1]);
    }
    next_ = after_next_;
    if constexpr (kMasked) load_bits(rows);
    read_ahead(block - 2);
  }

  FMHA_DEVICE int first_key() const { return first_key_; }

  // Going through the bits in order lets the compiler set seven predicates at once (R2P).
  FMHA_DEVICE void mask(Fragment<MaskBits::kBlockSide>& scores) const {
#pragma unroll
    for (int index = 0; index < kLaneRows * 32; ++index) {
      const int row = index / 32, bit = index % 32;
      float& score = scores.at(row, bit % 8 / 2 * 8 + bit / 8 * 2 + bit % 2);
      score = visible_[row] & (1u << bit) ? score : -INFINITY;
    }
  }

 private:
  static constexpr int kKeys = MaskBits::kBlockSide;
  using Bits = PairBits<kKeys>;

  FMHA_DEVICE void read_ahead(int block) {
    after_next_ = {0, ListedBlock::kInterior};
    if (block >= 0) {
      const int2 both = __ldg(reinterpret_cast<const int2*>(list_ + block));
      after_next_ = {both.x, both.y};
    }
  }

  // A warp's 16 rows are 64 consecutive words.
  template <class Tile>
  FMHA_DEVICE void load_bits(const LaneRows<Tile>& rows) {
    const uint32_t warp = (threadIdx.x / kWarpSize - kWarpgroupWarps) % (kKeys / kWarpRows);
    const uint32_t* const own = rows.problem.options.mask.words +
                                int64_t{next_.bits_row} * MaskBits::kBlockWords + 64 * warp +
                                lane_index();
    shares_ = {};
    if (next_.bits_row >= 0) shares_ = {{__ldg(own), __ldg(own + kWarpSize)}};
  }

  template <class Tile>
  FMHA_DEVICE Bits::RowShares under_row_masks(const LaneRows<Tile>& rows) const {
    return Bits::make_row_shares([&](int row, int word) {
      const int key = first_key_ + 32 * word;
      const Range* const keys = rows.info_of(row).keys;
      const uint32_t bits =
          range_bits(keys[kOwnKeys].from(key)) | range_bits(keys[kGlobalKeys].from(key));
      return without_hidden(rows, row, key, bits & range_bits(rows.tile.live_keys.from(key)));
    });
  }

  // Each lane of a quad has one of a row's four words. This gathers the lane's own two bits from
  // each of their bytes: those of word w go to the bits 2w and 2w + 1 of the same byte.
  static FMHA_DEVICE uint32_t lane_bits(uint32_t share) {
    uint32_t bits = 0;
#pragma unroll
    for (int word = 0; word < MaskBits::kBlockWords; ++word) {
      const uint32_t whole = __shfl_sync(kAllLanes, share, word, 4);
      bits |= __funnelshift_r(whole, whole, 2 * (quad_lane() - word)) & 0x03030303 << 2 * word;
    }
    return bits;
  }

  const ListedBlock* list_;
  ListedBlock next_, after_next_;
  Bits::RowShares shares_;  // Of `next_`.
  uint32_t visible_[kLaneRows];
  int first_key_;
};

}  // namespace fmha
