// The device side of the forward tile schedulers: claims tiles, and announces them to all warps.
//
// A tile is claimed only when the keys of the one before are nearly all on their way: the later,
// the better the balance between SMs. Without a plan the producer warp for K does that too. A plan
// takes longer to read, and gets the fourth warp.
#pragma once

#include "arch/tma.cuh"
#include "kernels/common/tile/forward/plan_reader.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

// One thread.
template <class Config>
FMHA_DEVICE void load_key_part(const typename Config::Params& params, SharedStorage<Config>& shared,
                               BoxOrigin origin, int part, PipelineState<Config::kKeyStages> state,
                               Barrier& full) {
  origin.column = Config::template first_column_of<typename Config::KeyBlock>(part);
  tma_load_tile(shared.keys[state.stage()], Config::kBlockN,
                Config::map_of(params, params.key, part), origin, CacheHint::EVICT_NORMAL, full);
}

// One thread.
template <class Config>
FMHA_DEVICE void schedule_and_load_keys(const typename Config::Params& params,
                                        SharedStorage<Config>& shared) {
  using Tile = typename Config::Tile;
  const ForwardProblem& problem = params.problem;
  typename TileQueue<Config>::Position position;
  PipelineState<Config::kKeyStages> state;

  for (uint32_t index = blockIdx.x; index < params.scheduler.order.tile_count();
       position.advance()) {
    const Tile tile = Tile::at(index, problem, params.scheduler, Config::kBlockN);
    shared.tiles.announce(position, [&](Tile& slot) { slot = tile; });
    const int batch = problem.key_batch.element_for(tile.place.batch);
#pragma unroll 1
    for (int block = tile.blocks.count - 1; block >= 0; --block, state.advance()) {
      if (block == 0) {  // Here the atomic's latency passes during the wait for a free buffer.
        index = gridDim.x + (params.tile_counter ? atomicAdd(params.tile_counter, 1) : 0);
      }
      const int first_key = tile.blocks.first_key_of(block, Config::kBlockN);
#pragma unroll
      for (int part = 0; part < Config::kParts; ++part) {
        if (part > 0) state.advance();
        load_key_part(params, shared, {batch, first_key, tile.place.key_head}, part, state,
                      shared.key_pipeline.acquire(state));
      }
    }
  }
  shared.tiles.announce(position, [](Tile& slot) { slot = {}; });
}

// One thread. A cache's scale for a whole head of keys becomes part of the tile's.
template <class Config>
FMHA_DEVICE void fold_key_scale(const ForwardProblem& problem, typename Config::Tile& tile) {
  if (Config::kFoldsScales && !problem.key_scales.is_by_row)
    tile.scale *= problem.key_scales.at(tile.place.batch, 0, tile.place.key_head);
}

// A whole warp.
template <class Config>
FMHA_DEVICE void follow_plan(const typename Config::Params& params, SharedStorage<Config>& shared) {
  const PlanEntry* const entries = params.scheduler.scratch.entries;
  int index = blockIdx.x, entry = 0;

  for (typename TileQueue<Config>::Position position;; position.advance()) {
    entry = find_entry(entries, entry, index);
    const bool exists = any_lane(entries[entry].num_splits > 0);
    if (lane_index() == 0) {
      shared.tiles.announce(position, [&](typename Config::Tile& slot) {
        slot.blocks = {};
        if (exists) {
          slot.init(index, entries[entry], params.problem, params.scheduler, Config::kBlockN);
          fold_key_scale<Config>(params.problem, slot);
        }
      });
    }
    if (!exists) return;
    __syncwarp();
    shared.next_tile_wanted.wait(position.count() % 2);
    index = claim_tile(params.tile_counter);
  }
}

// A whole warp. A tile's next block run is ready before it is asked for.
template <class Config>
FMHA_DEVICE void follow_plan_in_block_runs(const typename Config::Params& params,
                                           SharedStorage<Config>& shared) {
  using Tile = typename Config::Tile;
  const PlanEntry* const entries = params.scheduler.scratch.entries;
  typename TileQueue<Config>::Position position;

  for (int index = blockIdx.x, entry = 0;; index = claim_tile(params.tile_counter)) {
    entry = find_entry(entries, entry, index);
    if (!any_lane(entries[entry].num_splits > 0)) break;
    shared.block_runs.start(index, entries[entry], params.problem, params.scheduler);
    if constexpr (Config::kFoldsScales) {
      if (lane_index() == 0) fold_key_scale<Config>(params.problem, shared.block_runs.latest());
      __syncwarp();
    }
    const auto wait_until_wanted = [&] { shared.next_tile_wanted.wait(position.count() % 2 ^ 1); };
    for (bool is_last = false; !is_last; position.advance()) {
      const Tile& block_run = shared.block_runs.next(params.problem, params.scheduler);
      is_last = any_lane(block_run.is_last);
      wait_until_wanted();
      shared.tiles.announce_copy(position, block_run);
      shared.block_runs.mark_as_begun();
    }
    wait_until_wanted();
  }
  if (lane_index() == 0) shared.tiles.announce(position, [](Tile& slot) { slot.blocks = {}; });
}

}  // namespace fmha::sm90_forward
