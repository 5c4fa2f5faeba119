// Backward masking: hides the pairs of a step that the mask leaves out.
#pragma once

#include "kernels/common/tile/backward/warp_step.cuh"
#include "kernels/common/tile/mask.cuh"
#include "kernels/common/tile/pair_bits.cuh"

namespace fmha {

// Where registers allow, it lasts from one head's step to the next's. `Step` is a `WarpStep`.
template <class Config>
class BackwardMask {
 public:
  template <class Step>
  FMHA_DEVICE void look_up(const Step& step, const BackwardTileScheduler& scheduler) {
    if constexpr (Config::always_has(kBlockLists)) {
      const int bits_row = step.buffers.listed_block().bits_row;
      if (any_lane(bits_row >= 0)) return read_bits(step, bits_row);
    }
    if constexpr (Config::kHasBlockRuns) {
      read_table(step, scheduler);
    } else if constexpr (Config::kRemembersVisibleKeys) {
      // Varlen's ranges come from global memory, so the heads of a block share them.
      if (step.place.head == 0 || scheduler.head_by_head) {
        const auto bits = [&](int row) { return slot_bits(queries_of(step, row), quad_lane(), 0); };
        shares_[0] = __byte_perm(bits(0), bits(1), 0x5410);
      }
    }
  }

  template <class Step>
  FMHA_DEVICE void apply(const Step& step, Fragment<Config::kBlockM>& scores) const {
    if constexpr (Config::kHasBlockRuns) {
      PairBits<Config::kBlockM>::of_columns(shares_).fill_others(scores, -INFINITY);
    } else {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        if constexpr (Config::kRemembersVisibleKeys) {
#pragma unroll
          for (int slot = 0; slot < Fragment<Config::kBlockM>::kSlots; ++slot) {
            if (!(shares_[0] >> (16 * row + slot) & 1)) scores.at(row, slot) = -INFINITY;
          }
        } else {
          keep_only(scores, row, queries_of(step, row));
        }
      }
    }
  }

 private:
  // Counted from the M block's first query.
  template <class Step>
  static FMHA_DEVICE Range queries_of(const Step& step, int row) {
    return step.tile.queries_of(step.first_key() + row_in_warp(row)).from(step.first_token());
  }

  // Of a block that only the block mask cuts.
  template <class Step>
  FMHA_DEVICE void read_bits(const Step& step, int bits_row) {
    constexpr int kRowHalves = 2 * MaskBits::kBlockWords;
    const int64_t row = bits_row + step.own_token(0) % MaskBits::kBlockSide;
    const auto* const own = reinterpret_cast<const uint16_t*>(step.options().mask.words) +
                            row * kRowHalves + step.buffers.first_key_of_warp() / kWarpRows;
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      shares_[q_block] = __byte_perm(__ldg(own + 64 * q_block * kRowHalves),
                                     __ldg(own + (64 * q_block + 32) * kRowHalves), 0x5410);
    }
  }

  template <class Step>
  FMHA_DEVICE void read_table(const Step& step, const BackwardTileScheduler& scheduler) {
    const MaskBits& mask = step.options().mask;
    const bool differs_by_head = mask.words && mask.word_shape.group_heads > 1;
    const bool is_same_block = step.place.head > 0 && !scheduler.head_by_head;
    if (Config::kRemembersVisibleKeys && is_same_block && !differs_by_head) return;
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      const int low = step.own_token(2 * q_block), high = step.own_token(2 * q_block + 1);
      // Without branches between them, the loads wait for memory together.
      uint32_t bits = keys_in_range(step, low) | keys_in_range(step, high) << 16;
      if (any_lane(mask.words ||
                   step.info_of(low).is_scattered | step.info_of(high).is_scattered)) {
        bits = without_hidden(step, bits & 0xffff, low) | without_hidden(step, bits >> 16, high)
                                                              << 16;
      }
      shares_[q_block] = bits;
    }
    __syncwarp();
  }

  template <class Step>
  static FMHA_DEVICE uint32_t keys_in_range(const Step& step, int token) {
    const RowInfo& info = step.info_of(token);
    const int first = step.first_key();
    const uint32_t bits = range_bits(info.keys[kOwnKeys].from(first)) |
                          range_bits(info.keys[kGlobalKeys].from(first));
    return bits & range_bits(step.tile.live_keys.from(first)) &
           (step.tile.visibility.is_live(token) ? 0xffff : 0);
  }

  template <class Step>
  static FMHA_DEVICE uint32_t without_hidden(const Step& step, uint32_t bits, int token) {
    const ScoreOptions& options = step.options();
    const RowInfo& info = step.info_of(token);
    if (options.mask.words) {
      const MaskRange masks = step.tile.masks;
      bits &= options.mask.bits(masks.first + min(step.place.head, masks.count - 1), token,
                                step.first_key() - info.mask_origin);
    }
    return options.in_own_segment(bits, step.first_key(), info, step.tile.key_segments);
  }

  // With a row table, the `shares` of `PairBits::of_columns`. Otherwise a bit for each slot.
  uint32_t shares_[Config::kQBlocks] = {};
};

}  // namespace fmha
