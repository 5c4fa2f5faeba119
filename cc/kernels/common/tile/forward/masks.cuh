// Forward masking: hides what a lane's rows do not see of the block that starts at `first_key`.
#pragma once

#include "core/dispatch/features.h"
#include "kernels/common/tile/forward/rows.cuh"
#include "kernels/common/tile/mask.cuh"
#include "kernels/common/tile/pair_bits.cuh"

namespace fmha {

// By lengths and windows.
template <class Tile, int kColumns>
FMHA_DEVICE void mask_by_position(const LaneRows<Tile>& rows, int first_key,
                                  Fragment<kColumns>& scores) {
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    keep_only(scores, row, rows.tile.visibility.keys_of(rows.token_of(row)).from(first_key));
  }
}

struct RowKeys {
  Range of_row[kLaneRows];
};

template <class Tile>
FMHA_DEVICE RowKeys keys_in_table(const LaneRows<Tile>& rows) {
  return {{rows.tile.keys_of(rows.token_of(0)), rows.tile.keys_of(rows.token_of(1))}};
}

// Those of `bits`, for the keys from `first_key` on, that the boolean mask and segments leave.
template <class Tile>
FMHA_DEVICE uint32_t without_hidden(const LaneRows<Tile>& rows, int row, int first_key,
                                    uint32_t bits) {
  const Tile& tile = rows.tile;
  const ScoreOptions& options = rows.problem.options;
  if (options.mask.words) {
    const int head = min(tile.head_in_pack(rows.problem, rows.at(row)), tile.masks.count - 1);
    bits &=
        options.mask.bits(tile.masks.first + head, max(tile.first_query + rows.token_of(row), 0),
                          tile.first_key + first_key - rows.info_of(row).mask_origin);
  }
  if (!options.key_segments) return bits;
  return options.in_own_segment(
      bits, tile.first_key + first_key, rows.info_of(row),
      options.key_segments + int64_t{tile.place.batch} * rows.problem.keys);
}

template <class Tile, int kColumns>
FMHA_DEVICE void mask_by_table(const LaneRows<Tile>& rows, const RowKeys& keys, int first_key,
                               Fragment<kColumns>& scores) {
  const Tile& tile = rows.tile;
  if (any_lane(tile.needs_bits)) {
    const auto shares = PairBits<kColumns>::make_row_shares([&](int row, int word) {
      const int key = first_key + 32 * word;
      return without_hidden(rows, row, key, range_bits(tile.keys_of(rows.token_of(row)).from(key)));
    });
    return PairBits<kColumns>::of_rows(shares).fill_others(scores, -INFINITY);
  }
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row)
    keep_only(scores, row, keys.of_row[row].from(first_key));
}

// By the row table, if the call has one.
template <class Config, class Tile, int kColumns>
FMHA_DEVICE void mask_block(const LaneRows<Tile>& rows, int first_key, Fragment<kColumns>& scores) {
  if constexpr (Config::may_have(kRowTable)) {
    if (Config::has(rows.problem.options, kRowTable))
      return mask_by_table(rows, keys_in_table(rows), first_key, scores);
  }
  mask_by_position(rows, first_key, scores);
}

}  // namespace fmha
