// Searches and summaries that the lanes of a warp share. All lanes call these.
#pragma once

#include "arch/warp.cuh"
#include "core/mask/row_info.h"

namespace fmha {

// The `search` of core/mask/block_runs.h.
struct WarpSearch {
  template <class Test>
  FMHA_DEVICE int operator()(Range range, Test test) const {
#pragma unroll 1
    for (int end = range.end; end > range.begin; end -= kWarpThreads) {
      const int index = end - 1 - lane_index();
      const uint32_t passed = __ballot_sync(kAllLanes, index >= range.begin && test(index));
      if (passed) return end + 1 - __ffs(passed);
    }
    return range.begin;
  }
};

// What the rows of `tokens` in a table see of one part, within `bounds`.
FMHA_DEVICE Sight sight_of(const RowFacts* rows, Range tokens, int part, Range bounds) {
  Sight sight;
#pragma unroll 2
  for (int token = tokens.begin + lane_index(); token < tokens.end; token += kWarpThreads) {
    sight.add(rows[token].keys[part].within(bounds), rows[token].is_scattered);
  }
  const auto least = [](int value) { return __reduce_min_sync(kAllLanes, value); };
  const auto most = [](int value) { return __reduce_max_sync(kAllLanes, value); };
  return {{least(sight.any.begin), most(sight.any.end)},
          {most(sight.all.begin), least(sight.all.end)}};
}

}  // namespace fmha
