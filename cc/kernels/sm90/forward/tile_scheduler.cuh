// The device side of the forward tile schedulers: claims tiles, and announces them to all warps.
//
// A tile is claimed only when the keys of the one before are nearly all on their way: the later,
// the better the balance between multiprocessors. Without a plan the warp for keys does that too. A
// plan takes longer to read, and gets the fourth warp.
#pragma once

#include "arch/tma.cuh"
#include "kernels/common/tile/forward/plan_reader.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

// One thread.
template <class Config>
FMHA_DEVICE void schedule_and_load_keys(const typename Config::Parameters& parameters,
                                        SharedMemory<Config>& shared) {
  using Tile = typename Config::Tile;
  const ForwardProblem& problem = parameters.problem;
  typename TileQueue<Config>::Position position;
  Cursor<Config::kKeyStages> cursor;

  for (uint32_t index = blockIdx.x; index < parameters.schedule.order.tile_count();
       position.advance()) {
    const Tile tile = Tile::at(index, problem, parameters.schedule, Config::kBlockKeys);
    shared.tiles.announce(position, [&](Tile& slot) { slot = tile; });
    const int batch = problem.key_batch.element_for(tile.place.batch);
#pragma unroll 1
    for (int block = tile.blocks.count - 1; block >= 0; --block, cursor.advance()) {
      if (block == 0) {  // Here the atomic's latency passes during the wait for a free buffer.
        index = gridDim.x + (parameters.tiles_taken ? atomicAdd(parameters.tiles_taken, 1) : 0);
      }
      const int first_key = tile.blocks.first_key_of(block, Config::kBlockKeys);
      load_panels(shared.keys[cursor.stage()], Config::kBlockKeys, parameters.key,
                  {batch, first_key, tile.place.key_head}, CacheHint::EVICT_NORMAL,
                  shared.key_pipeline.acquire(cursor));
    }
  }
  shared.tiles.announce(position, [](Tile& slot) { slot = {}; });
}

// A whole warp.
template <class Config>
FMHA_DEVICE void follow_plan(const typename Config::Parameters& parameters,
                             SharedMemory<Config>& shared) {
  const PlanEntry* const entries = parameters.schedule.scratch.entries;
  int index = blockIdx.x, entry = 0;

  for (typename TileQueue<Config>::Position position;; position.advance()) {
    entry = find_entry(entries, entry, index);
    const bool exists = any_lane(entries[entry].pieces > 0);
    if (lane_index() == 0) {
      shared.tiles.announce(position, [&](typename Config::Tile& slot) {
        slot.blocks = {};
        if (exists) {
          slot.become(index, entries[entry], parameters.problem, parameters.schedule,
                      Config::kBlockKeys);
        }
      });
    }
    if (!exists) return;
    __syncwarp();
    shared.next_tile_wanted.wait(position.count() % 2);
    index = claim_tile(parameters.tiles_taken);
  }
}

// A whole warp. A tile's next stretch is ready before it is asked for.
template <class Config>
FMHA_DEVICE void follow_plan_in_stretches(const typename Config::Parameters& parameters,
                                          SharedMemory<Config>& shared) {
  using Tile = typename Config::Tile;
  const PlanEntry* const entries = parameters.schedule.scratch.entries;
  typename TileQueue<Config>::Position position;

  for (int index = blockIdx.x, entry = 0;; index = claim_tile(parameters.tiles_taken)) {
    entry = find_entry(entries, entry, index);
    if (!any_lane(entries[entry].pieces > 0)) break;
    shared.stretches.start(index, entries[entry], parameters.problem, parameters.schedule);
    const auto wait_until_wanted = [&] { shared.next_tile_wanted.wait(position.count() % 2 ^ 1); };
    for (bool is_last = false; !is_last; position.advance()) {
      const Tile& stretch = shared.stretches.next(parameters.problem, parameters.schedule);
      is_last = any_lane(stretch.is_last);
      wait_until_wanted();
      shared.tiles.announce_copy(position, stretch);
      shared.stretches.mark_as_begun();
    }
    wait_until_wanted();
  }
  if (lane_index() == 0) shared.tiles.announce(position, [](Tile& slot) { slot.blocks = {}; });
}

}  // namespace fmha::sm90_forward
