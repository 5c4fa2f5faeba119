// Claims tiles of the split-KV plan, and finds their entries.
#pragma once

#include "arch/warp.cuh"
#include "core/scheduler/split_kv_plan.h"

namespace fmha {

// A whole warp. Tiles are claimed in order, so the search goes on from the last one's entry.
FMHA_DEVICE int find_entry(const PlanEntry* entries, int first, int tile) {
  static_assert(PlanEntry::kEndMarks >= kWarpSize);
  for (;; first += kWarpSize) {
    const uint32_t later = __ballot_sync(kAllLanes, entries[first + lane_index()].end_tile > tile);
    if (later) return first + __ffs(later) - 1;
  }
}

// A whole warp.
FMHA_DEVICE int claim_tile(int* tile_counter) {
  int index = 0;
  if (lane_index() == 0) index = gridDim.x + atomicAdd(tile_counter, 1);
  return __shfl_sync(kAllLanes, index, 0);
}

}  // namespace fmha
