// Dropout. It is a hook on P, after the softmax, and its factor is left for the epilogues.
//
// Callers test for the feature. All lanes call all of this.
#pragma once

#include "kernels/common/score_mod/hooks.cuh"
#include "kernels/common/tile/pair_bits.cuh"

namespace fmha {

template <int kKeys>
class ForwardDropout {
 public:
  template <class Tile>
  FMHA_DEVICE void look_up(const LaneRows<Tile>& rows) {
#pragma unroll
    for (int share = 0; share < Bits::kRowShares; ++share) {
      const int row = Bits::row_of_share(share);
      const RowInfo& info = rows.info_of(row);
      const HeadSeed seed = rows.problem.options.dropout.seeds[rows.batch_head(row)];
      rows_[share] = {info.index, seed.in_stream(info.stream)};
      key_offset_ = rows.problem.options.dropout.has_offsets ? -info.first_key : 0;
    }
  }

  FMHA_DEVICE void draw(const Dropout& dropout, uint32_t first_key) {
    const uint32_t key = key_offset_ + first_key + 32 * Bits::word_of_share();
    const uint32_t group = key / Dropout::kGroupKeys, shift = key % Dropout::kGroupKeys;
#pragma unroll
    for (int share = 0; share < Bits::kRowShares; ++share) {
      kept_.words[share] = dropout.kept({group, rows_[share]}, {group + 1, rows_[share]});
    }
    if (!dropout.has_offsets || shift == 0) return;
    // Blocks start at a multiple of 16 of the call's keys, and so reach into a third group.
#pragma unroll
    for (int share = 0; share < Bits::kRowShares; ++share) {
      const Dropout::Group third = {group + 2, rows_[share]};
      kept_.words[share] = __funnelshift_r(kept_.words[share], dropout.kept(third, third), shift);
    }
  }

  template <class Element>
  FMHA_DEVICE void drop(PackedFragment<Element, kKeys>& probs) const {
    Bits::of_rows(kept_).clear_others(probs);
  }

  // All three steps, for kernels that keep nothing between blocks.
  template <class Tile, class... Probs>
  static FMHA_DEVICE void draw_and_drop(const LaneRows<Tile>& rows, int first_key,
                                        Probs&... probs) {
    ForwardDropout dropper;
    dropper.look_up(rows);
    dropper.draw(rows.problem.options.dropout, first_key);
    (dropper.drop(probs), ...);
  }

 private:
  using Bits = PairBits<kKeys>;

  Dropout::Row rows_[Bits::kRowShares];
  uint32_t key_offset_;
  typename Bits::RowShares kept_;
};

template <class Config>
class BackwardDropout {
 public:
  template <class Step>
  FMHA_DEVICE void draw(const Step& step) {
    uint32_t shares[Config::kQBlocks];
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block)
      shares[q_block] = kept_keys(step, q_block);
    kept_ = Bits::of_columns(shares);
  }

  template <class Element>
  FMHA_DEVICE void drop(PackedFragment<Element, Config::kBlockM>& probs) const {
    kept_.clear_others(probs);
  }
  FMHA_DEVICE void drop(Fragment<Config::kBlockM>& dp) const { kept_.fill_others(dp, 0.f); }

 private:
  using Bits = PairBits<Config::kBlockM>;
  static_assert(Dropout::kGroupKeys == kWarpRows);

  template <class Step>
  static FMHA_DEVICE uint32_t kept_keys(const Step& step, int q_block) {
    const Dropout& dropout = step.options().dropout;
    const HeadSeed seed = step.buffers.stats()->seed;
    if (step.problem.forward.is_dense() && !dropout.has_offsets) {  // This spares the table.
      const uint32_t group = static_cast<uint32_t>(step.first_key()) / Dropout::kGroupKeys;
      return dropout.kept({group, {step.own_token(2 * q_block), seed}},
                          {group, {step.own_token(2 * q_block + 1), seed}});
    }
    const RowInfo &low = step.info_of(step.own_token(2 * q_block)),
                  &high = step.info_of(step.own_token(2 * q_block + 1));
    const int low_key = step.first_key() - low.first_key,
              high_key = step.first_key() - high.first_key;
    // Keys count from their sequence's first, so the warp's lie in two groups.
    uint32_t first = 0, second = 0;
#pragma unroll 1
    for (uint32_t next = 2; next-- > 0;) {
      second = first;
      first = dropout.kept({(low_key >> 4) + next, {low.index, seed.in_stream(low.stream)}},
                           {(high_key >> 4) + next, {high.index, seed.in_stream(high.stream)}});
    }
    return __byte_perm(__byte_perm(first, second, 0x5410) >> (low_key & 15),
                       __byte_perm(first, second, 0x7632) >> (high_key & 15), 0x5410);
  }

  Bits kept_ = {};
};

}  // namespace fmha
