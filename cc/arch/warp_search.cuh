// Warp-wide searches and reductions over masks. All lanes call these.
#pragma once

#include "arch/warp.cuh"
#include "core/mask/row_info.h"

namespace fmha {

// The `search` of core/mask/block_runs.h.
struct WarpSearch {
  template <class Test>
  FMHA_DEVICE int operator()(Range range, Test test) const {
#pragma unroll 1
    for (int end = range.end; end > range.begin; end -= kWarpSize) {
      const int index = end - 1 - lane_index();
      const uint32_t passed = __ballot_sync(kAllLanes, index >= range.begin && test(index));
      if (passed) return end + 1 - __ffs(passed);
    }
    return range.begin;
  }
};

// The bounds of one `KeyInterval` over the row table's `tokens`, clipped to `bounds`.
FMHA_DEVICE KeyBounds key_bounds_of(const RowInfo* rows, Range tokens, int interval, Range bounds) {
  KeyBounds key_bounds;
#pragma unroll 2
  for (int token = tokens.begin + lane_index(); token < tokens.end; token += kWarpSize) {
    key_bounds.add(rows[token].keys[interval].within(bounds), rows[token].is_scattered);
  }
  const auto least = [](int value) { return __reduce_min_sync(kAllLanes, value); };
  const auto most = [](int value) { return __reduce_max_sync(kAllLanes, value); };
  return {{least(key_bounds.any.begin), most(key_bounds.any.end)},
          {most(key_bounds.all.begin), least(key_bounds.all.end)}};
}

}  // namespace fmha
