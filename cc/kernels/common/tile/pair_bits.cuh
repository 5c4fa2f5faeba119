// A bit for each pair of a warp's fragment: whether it is visible, or whether dropout keeps it.
//
// Bits come as runs of keys of one query, and cost enough that no two lanes should work out the
// same. So each makes its share, and the warp trades them. All lanes call all of this.
#pragma once

#include <cmath>

#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// A lane's bits, in a form that masks floats and packed pairs alike in few instructions. Byte p of
// a word has the two bits of the row's pair 4 * word + p, as its highest.
template <int kColumns>
class PairBits {
 public:
  // With queries as rows, a lane makes the bits of the 32 columns from `32 * word_of_share()` on,
  // for one or both of its rows.
  static constexpr int kRowShares = (kColumns + 32) / 64;

  struct RowShares {
    uint32_t words[kRowShares];
  };

  static FMHA_DEVICE int row_of_share(int share) {
    return share + (kWords == 1 ? kept_row() : quad_lane() / kWords);
  }
  static FMHA_DEVICE int word_of_share() { return quad_lane() % kWords; }

  template <class Make>
  static FMHA_DEVICE RowShares make_row_shares(Make make) {
    RowShares shares;
#pragma unroll
    for (int share = 0; share < kRowShares; ++share) {
      shares.words[share] = make(row_of_share(share), word_of_share());
    }
    return shares;
  }

  static FMHA_DEVICE PairBits of_rows(const RowShares& shares) {
    static_assert(kWords == 1 || kWords == 2 || kWords == 4);
    PairBits bits;
#pragma unroll
    for (int index = 0; index < kLaneRows * kWords; ++index) {
      const uint32_t word = __shfl_sync(kAllLanes, shares.words[index / 4], index % 4, 4);
      bits.words_[index / kWords][index % kWords] = word << (6 - 2 * quad_lane());
    }
    return bits;
  }

  // For the warp's 16 keys as rows. A lane's `shares[q_block]` has their bits for the column
  // `64 * q_block + lane` in its low half, and for the column 32 further on in its high half.
  static FMHA_DEVICE PairBits of_columns(const uint32_t (&shares)[kColumns / 64]) {
    PairBits bits;
#pragma unroll
    for (int q_block = 0; q_block < kWords / 2; ++q_block) {
      const uint32_t own = shares[q_block];
      // Bytes 0 and 2 are for row 0 and the two halves, and bytes 1 and 3 for row 1.
      uint32_t by_pair[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto of_column = [&](int odd) {
          return __shfl_sync(kAllLanes, own, 8 * pair + 2 * quad_lane() + odd) >> lane_index() / 4;
        };
        by_pair[pair] = (of_column(0) << 6 & 0x40404040) | (of_column(1) << 7 & 0x80808080);
      }
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const uint32_t both = 0x40 + 0x11 * byte;
        bits.words_[byte % 2][2 * q_block + byte / 2] =
            __byte_perm(__byte_perm(by_pair[0], by_pair[1], both),
                        __byte_perm(by_pair[2], by_pair[3], both), 0x5410);
      }
    }
    return bits;
  }

  // Replaces the values whose bits are clear.
  FMHA_DEVICE void fill_others(Fragment<kColumns>& fragment, float filler) const {
#pragma unroll
    for (int index = 0; index < kLaneRows * kColumns / 4; ++index) {
      const int row = index % kLaneRows, slot = index / kLaneRows;
      const bool is_set = words_[row][slot / 8] >> (slot / 2 % 4 * 8 + 6 + slot % 2) & 1;
      fragment.at(row, slot) = is_set ? fragment.at(row, slot) : filler;
    }
  }

  template <class Element>
  FMHA_DEVICE void clear_others(PackedFragment<Element, kColumns>& fragment) const {
#pragma unroll
    for (int index = 0; index < kLaneRows * kColumns / 8; ++index) {
      const int row = index % kLaneRows, pair = index / kLaneRows;
      const uint32_t word = words_[row][pair / 4];
      fragment.at(row, pair) &= signs_as_halves(word << 1, word, pair % 4);
    }
  }

  FMHA_DEVICE void clear_others(PackedFragment<Tf32, kColumns>& fragment) const {
    fill_others(fragment.rounded, 0.f);
  }

 private:
  static constexpr int kWords = kColumns / 32;

  uint32_t words_[kLaneRows][kWords];
};

}  // namespace fmha
