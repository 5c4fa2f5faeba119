// A consumer warp's way through a tile's block list, from the last block to the first.
//
// Entries load two blocks ahead and bits one, so that neither is ever waited for. All lanes call
// all of this.
#pragma once

#include "kernels/common/tile/forward/masks.cuh"

namespace fmha {

class ListReader {
 public:
  // Moves to a tile's first block, with `advance` and `add_row_masks`.
  template <class Tile>
  FMHA_DEVICE void start(const LaneRows<Tile>& rows, int block) {
    next_ = rows.tile.last;
    list_ = rows.tile.list;
    // A warp's 16 rows are 64 consecutive words.
    const uint32_t warp = (threadIdx.x / kWarpSize - kWarpgroupWarps) % (kKeys / kWarpRows);
    words_ = rows.problem.options.mask.words + opaque(64 * warp + lane_index());
    read_ahead(block - 1);
    load_bits();
    advance<true>(block);
    add_row_masks(rows);
  }

  // It has no branch and waits for nothing, so it fits between a block's two GEMMs.
  template <bool kMasked>
  FMHA_DEVICE void advance(int block) {
    first_key_ = next_.block * kKeys;
    if constexpr (kMasked)
      own_ = shares_, needs_rows_ = next_.bits_row == ListedBlock::kUnderRowMasks;
    next_ = after_next_;
    if constexpr (kMasked) load_bits();
    read_ahead(block - 2);
  }

  // Before any masking.
  template <class Tile>
  FMHA_DEVICE void add_row_masks(const LaneRows<Tile>& rows) {
    if (any_lane(needs_rows_)) own_ = under_row_masks(rows);
  }

  FMHA_DEVICE int first_key() const { return first_key_; }

  FMHA_DEVICE void mask(Fragment<MaskBits::kBlockSide>& scores) const {
#pragma unroll
    for (int word = 0; word < MaskBits::kBlockWords; ++word) mask_word(scores, word);
  }

  // For `OnlineSoftmax::try_in_groups`.
  FMHA_DEVICE auto group_masker(Fragment<MaskBits::kBlockSide>& scores) const {
    const uint32_t shown = __ballot_sync(kAllLanes, own_.words[0] | own_.words[1]);
    return [this, shown, &scores](int word) {
      if (!(shown & 0x11111111 << word)) return false;
      mask_word(scores, word);
      return true;
    };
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

  FMHA_DEVICE void load_bits() {
    const uint32_t* const own = words_ + int64_t{next_.bits_row} * MaskBits::kBlockWords;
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

  // Each lane of a quad has one of a row's four words, and needs two bits of each of its bytes.
  FMHA_DEVICE void mask_word(Fragment<kKeys>& scores, int word) const {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const uint32_t bits = __shfl_sync(kAllLanes, own_.words[row], word, 4) >> 2 * quad_lane();
#pragma unroll
      for (int slot = 0; slot < 8; ++slot) {
        float& score = scores.at(row, 8 * word + slot);
        score = bits & 1u << column_of_slot(slot, 0) ? score : -INFINITY;
      }
    }
  }

  const ListedBlock* list_;
  const uint32_t* words_;  // The lane's first, in a block that starts at row 0.
  ListedBlock next_, after_next_;
  Bits::RowShares own_, shares_;  // Of this block, and of `next_`.
  int first_key_;
  bool needs_rows_;
};

}  // namespace fmha
