// The producer of the Hopper backward kernel. A step is one M block of one query head.
#pragma once

#include "arch/live_rows.cuh"
#include "kernels/common/tile/backward/block_runs.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm90/backward/config.cuh"
#include "kernels/sm90/backward/dq_accum.cuh"
#include "kernels/sm90/backward/params.h"

namespace fmha::sm90_backward {

// A whole warp. Afterwards TMA may read the statistics of the tile's queries.
FMHA_DEVICE void wait_for_preprocess(const BackwardProblem& problem, const BackwardTile& tile) {
  const PassOverlap& overlap = problem.overlap;
  if (!any_lane(overlap.exists() && tile.exists())) return;
  const int* const count =
      overlap.preprocessed + problem.head_range_of(tile.batch, tile.first_head);
  semaphore_wait_as_warp(count, overlap.range_q_blocks);
  fence_global_proxy_async();
}

// It claims the next tile only when the last one's queries are on their way. A tile that was
// claimed long before it starts would hold up those that add after it. Even the first comes from
// the counter, so that no tile waits for a CTA that is not running yet.
template <class Config>
FMHA_DEVICE void schedule_and_load_queries(const Params& params, SharedStorage<Config>& shared) {
  const BackwardProblem& problem = params.problem;
  LiveRowLoader loader(shared.unclean_queries_loaded);
  PipelineState<Config::kQueryStages> query_state;
  PipelineState<Config::kDoutStages> dout_state;

  for (PipelineState<2> tile_state;; tile_state.advance()) {
    auto& tile = shared.tiles[tile_state.stage()];
    Barrier& announced = shared.tile_pipeline.acquire(tile_state);
    if constexpr (Config::kHasBlockLists) {
      if (cute::elect_one_sync()) {
        tile.ordinal = tile_state.count();
        tile.init(atomicAdd(problem.scratch.tile_counter, 1), problem, params.scheduler);
        announced.arrive();
      }
    } else if constexpr (Config::kHasBlockRuns) {
      find_next_block_run<kConsumerWarps>(problem, params.scheduler, shared.tiles,
                                          tile_state.count());
      if (cute::elect_one_sync()) announced.arrive();
    } else {
      if (cute::elect_one_sync()) {
        tile.init(atomicAdd(problem.scratch.tile_counter, 1), problem, params.scheduler,
                  Config::kBlockM, Config::kBlockN);
      }
      __syncwarp();
      wait_for_preprocess(problem, tile);
      if (cute::elect_one_sync()) announced.arrive();
    }
    __syncwarp();
    if (!tile.exists()) return;
    if (tile.blocks.empty()) continue;

    const Range live = tile.visibility.transposed().live_keys();
    BackwardStep step = tile.first_step();
#pragma unroll 1
    do {
      const BoxOrigin origin = {tile.batch, tile.with_m_block(step).block * Config::kBlockM,
                                tile.first_head + step.head};
      const auto q_blocks = [&] {
        return problem.scratch.stats +
               problem.q_block_index(origin.batch, origin.head, origin.token / kChunkSide);
      };
      const bool must_clear =
          problem.confines_nan() &&
          any_lane(q_blocks()[lane_index() % Config::kQBlocks].has_rows_to_clear);
      const auto load = [&](auto& target, const CUtensorMap& map, int gap, Barrier& full) {
        loader.load(target, map, {origin.batch, origin.token, origin.head + gap}, live,
                    problem.forward.queries, full, must_clear,
                    [&] { clear_marked_rows(target, q_blocks()); });
      };
      Barrier& full = shared.query_pipeline.acquire(query_state);
      if (cute::elect_one_sync()) {
        if constexpr (Config::kHasBlockLists)
          shared.listed_blocks[query_state.stage()] = tile.list[step.block];
        load_bytes(shared.stats[query_state.stage()], q_blocks(), full);
      }
      __syncwarp();
      load(shared.queries[query_state.stage()], params.query, tile.gap_heads, full);
      load(shared.dout[dout_state.stage()], params.dout, 0,
           shared.dout_pipeline.acquire(dout_state));
      query_state.advance();
      dout_state.advance();
    } while (params.scheduler.advance(step, tile.blocks));
  }
}

template <class Config>
FMHA_DEVICE void load_keys_and_values(const Params& params, SharedStorage<Config>& shared) {
  const ForwardProblem& problem = params.problem.forward;
  LiveRowLoader loader(shared.unclean_keys_loaded);

  shared.for_each_tile([&](const auto& tile, PipelineState<1> state) {
    if (!tile.starts_its_keys()) return __syncwarp();
    if (tile.blocks.empty()) {
      shared.key_pipeline.skip(state);
      shared.value_pipeline.skip(state);
      return;
    }
    const BoxOrigin keys = {problem.key_batch.element_for(tile.batch), tile.first_key,
                            tile.key_head};
    const BoxOrigin values = {problem.value_batch.element_for(tile.batch), keys.token, keys.head};
    // The only buffers come free just before they are needed again: too late to go to memory.
    if (state.count() > 0 && cute::elect_one_sync()) {
      tma_prefetch_tile<typename Config::Keys>(params.key, keys);
      tma_prefetch_tile<typename Config::Values>(params.value, values);
    }
    __syncwarp();
    const Range live = tile.visibility.live_keys();
    // The ping-pong frees V first.
    loader.load(shared.values, params.value, values, live, problem.keys,
                shared.value_pipeline.acquire(state));
    loader.load(shared.keys, params.key, keys, live, problem.keys,
                shared.key_pipeline.acquire(state));
  });
}

template <class Config>
FMHA_DEVICE void produce(const Params& params, SharedStorage<Config>& shared, int warp) {
  if (warp == 0) {
    schedule_and_load_queries(params, shared);
  } else if (warp == 1) {
    load_keys_and_values(params, shared);
  } else if (lane_index() == 0) {
    accumulate_dq(params, shared, warp - 2);
  }
}

}  // namespace fmha::sm90_backward
