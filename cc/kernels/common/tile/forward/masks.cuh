// Forward masking: hides what a lane's rows do not see of the block that starts at `first_key`.
#pragma once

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

template <class Tile, int kColumns>
FMHA_DEVICE void mask_by_table(const LaneRows<Tile>& rows, const RowKeys& keys, int first_key,
                               Fragment<kColumns>& scores) {
  const Tile& tile = rows.tile;
  const auto keys_from = [&](int row, int key) {
    return (row == 0 ? keys.of_row[0] : keys.of_row[1]).from(key);
  };
  if (any_lane(tile.needs_bits)) {
    const ScoreOptions& options = rows.problem.options;
    const auto shares = PairBits<kColumns>::make_row_shares([&](int row, int word) {
      const int key = first_key + 32 * word;
      return options.without_hidden(
          range_bits(keys_from(row, key)), tile.first_key + key, rows.info_of(row),
          options.key_segments + int64_t{tile.place.batch} * rows.problem.keys,
          options.mask.words + tile.first_word + rows.offset_in(options.mask.word_shape, row));
    });
    return PairBits<kColumns>::of_rows(shares).fill_others(scores, -INFINITY);
  }
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) keep_only(scores, row, keys_from(row, first_key));
}

}  // namespace fmha
