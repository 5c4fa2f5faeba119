// The copying side of the Hopper backward kernel. A step is one block of queries of one head.
#pragma once

#include "arch/live_rows.cuh"
#include "kernels/common/tile/backward/block_runs.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm90/backward/config.cuh"
#include "kernels/sm90/backward/dq_accum.cuh"
#include "kernels/sm90/backward/params.h"

namespace fmha::sm90_backward {

// It claims the next tile only when the last one's queries are on their way. A tile that was
// claimed long before it starts would hold up those that add after it. Even the first comes from
// the counter, so that no tile waits for a block that is not running yet.
template <class Config>
FMHA_DEVICE void schedule_and_load_queries(const Parameters& parameters,
                                           SharedMemory<Config>& shared) {
  const BackwardProblem& problem = parameters.problem;
  LiveRowLoader loader(shared.unclean_queries_loaded);
  Cursor<2> query_cursor;
  Cursor<Config::kOutStages> out_cursor;

  for (Cursor<2> tile_cursor;; tile_cursor.advance()) {
    auto& tile = shared.tiles[tile_cursor.stage()];
    Barrier& announced = shared.tile_pipeline.acquire(tile_cursor);
    if constexpr (Config::kHasStretches) {
      find_next_stretch<kConsumerWarps>(problem, parameters.schedule, shared.tiles,
                                        tile_cursor.count());
      if (cute::elect_one_sync()) announced.arrive();
    } else if (cute::elect_one_sync()) {
      tile.become(atomicAdd(problem.scratch.tiles_taken, 1), problem, parameters.schedule,
                  Config::kBlockQueries, Config::kTileKeys);
      announced.arrive();
    }
    __syncwarp();
    if (!tile.exists()) return;
    if (tile.blocks.empty()) continue;

    const Range live = tile.visibility.transposed().live_keys();
    BackwardStep step = tile.first_step();
#pragma unroll 1
    do {
      const BoxOrigin origin = {tile.batch, step.block * Config::kBlockQueries,
                                tile.first_head + step.head};
      const auto bands = [&] {
        return problem.scratch.statistics +
               problem.band_index(origin.batch, origin.head, origin.token / kChunkSide);
      };
      const bool must_clear = problem.confines_nan() &&
                              any_lane(bands()[lane_index() % Config::kBands].has_rows_to_clear);
      const auto load = [&](auto& target, const CUtensorMap& map, int gap, Barrier& full) {
        loader.load(target, map, {origin.batch, origin.token, origin.head + gap}, live,
                    problem.forward.queries, full, must_clear,
                    [&] { clear_marked_rows(target, bands()); });
      };
      Barrier& full = shared.query_pipeline.acquire(query_cursor);
      if (cute::elect_one_sync())
        load_bytes(shared.statistics[query_cursor.stage()], bands(), full);
      __syncwarp();
      load(shared.queries[query_cursor.stage()], parameters.query, tile.gap_heads, full);
      load(shared.out_gradients[out_cursor.stage()], parameters.out_gradient, 0,
           shared.out_pipeline.acquire(out_cursor));
      query_cursor.advance();
      out_cursor.advance();
    } while (parameters.schedule.advance(step, tile.blocks));
  }
}

template <class Config>
FMHA_DEVICE void load_keys_and_values(const Parameters& parameters, SharedMemory<Config>& shared) {
  const ForwardProblem& problem = parameters.problem.forward;
  LiveRowLoader loader(shared.unclean_keys_loaded);

  shared.for_each_tile([&](const auto& tile, Cursor<1> cursor) {
    if (!tile.starts_its_keys()) return __syncwarp();
    if (tile.blocks.empty()) {
      shared.key_pipeline.skip(cursor);
      shared.value_pipeline.skip(cursor);
      return;
    }
    const BoxOrigin keys = {problem.key_batch.element_for(tile.batch), tile.first_key,
                            tile.key_head};
    const BoxOrigin values = {problem.value_batch.element_for(tile.batch), keys.token, keys.head};
    // The only buffers come free just before they are needed again: too late to go to memory.
    if (cursor.count() > 0 && cute::elect_one_sync()) {
      prefetch_panels<typename Config::Keys>(parameters.key, keys);
      prefetch_panels<typename Config::Values>(parameters.value, values);
    }
    __syncwarp();
    const Range live = tile.visibility.live_keys();
    loader.load(shared.keys, parameters.key, keys, live, problem.keys,
                shared.key_pipeline.acquire(cursor));
    loader.load(shared.values, parameters.value, values, live, problem.keys,
                shared.value_pipeline.acquire(cursor));
  });
}

template <class Config>
FMHA_DEVICE void produce(const Parameters& parameters, SharedMemory<Config>& shared, int warp) {
  if (warp == 0) {
    schedule_and_load_queries(parameters, shared);
  } else if (warp == 1) {
    load_keys_and_values(parameters, shared);
  } else if (lane_index() == 0) {
    write_query_gradients(parameters, shared, warp - 2);
  }
}

}  // namespace fmha::sm90_backward
