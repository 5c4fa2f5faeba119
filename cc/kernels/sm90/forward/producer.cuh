// The producer of the Hopper forward kernel: one warp each for keys, values and queries, so that
// none waits behind another's full buffers. Only MLA's Q is partly loaded by the warp for values.
// Blocks go from a tile's last to its first.
#pragma once

#include "arch/live_rows.cuh"
#include "kernels/sm90/forward/config.cuh"
#include "kernels/sm90/forward/load_q.cuh"
#include "kernels/sm90/forward/paged_kv.cuh"
#include "kernels/sm90/forward/tile_scheduler.cuh"
#include "kernels/sm90/forward/value_buffers.cuh"

namespace fmha::sm90_forward {

// Two buffers of latents are too few to hide the latency of DRAM. The leader's come free in time,
// unless they must be widened too.
template <class Config>
inline constexpr PageDuties kOfKeys = {true, Config::kIsMla && Config::kWidens};
template <class Config>
inline constexpr PageDuties kOfValues = {false, Config::kIsMla && !Config::kSplitsUnevenly};

// Scales by token go with their rows, which TMA therefore does not load.
template <class Config, class Landed, class Rows>
FMHA_DEVICE void gather_scales(const BlockScales& scales, Landed& landing, int stage,
                               const Rows& rows) {
  if constexpr (Config::kStagesScales) {
    if (scales.is_by_row) gather_floats(landing.scales[stage], scales.values, rows);
  }
}

// A whole warp.
template <class Config>
FMHA_DEVICE void load_planned_keys(const typename Config::Params& params,
                                   SharedStorage<Config>& shared) {
  const ForwardProblem& problem = params.problem;
  constexpr int kBlocksLeft = Config::kHasBlockRuns ? 5 : 1;  // A row table is slow to survey.
  PipelineState<Config::kKeyStages> state;

  for (typename TileQueue<Config>::Position position;; position.advance()) {
    const auto& tile = shared.tiles.wait_for(position);
    if (!any_lane(tile.exists())) return wait_for_gathers();
    const auto ask_in_time = [&](int block) {
      if (block == min(tile.blocks.count - 1, kBlocksLeft) && lane_index() == 0) {
        shared.next_tile_wanted.arrive();
      }
      __syncwarp();
    };
    const int batch = problem.key_batch.element_for(tile.place.batch);
    if (Config::is_paged(problem)) {
      const Pool pool = {problem.key, params.key, batch, Config::stored_columns(problem.head_size),
                         Config::stored_columns(Config::kFirstKeyColumn)};
      using Block = typename Config::template Loaded<typename Config::KeyBlock>;
      PageLoader<Block, typename Config::Tile, kOfKeys<Config>, Config::kParts>(problem.pages, pool,
                                                                                tile)
          .run(
              shared.keys, state, ask_in_time,
              [&](int) -> Barrier& {
                return shared.acquire(shared.key_pipeline, shared.key_landing, state);
              },
              [&](const auto& rows) {
                gather_scales<Config>(problem.key_scales, shared.key_landing, state.stage(), rows);
              },
              [] {});
      continue;
    }
#pragma unroll 1
    for (int block = tile.blocks.count - 1; block >= 0; --block, state.advance()) {
      ask_in_time(block);
      const int key = tile.first_key + tile.first_key_of(block, Config::kBlockN);
#pragma unroll
      for (int part = 0; part < Config::kParts; ++part) {
        if (part > 0) state.advance();
        Barrier& full = shared.key_pipeline.acquire(state);
        if (cute::elect_one_sync())
          load_key_part(params, shared, {batch, key, tile.place.key_head}, part, state, full);
        __syncwarp();
      }
    }
  }
}

// A whole warp. Unlike dead keys, whose scores the mask overwrites, dead values need cleaning. So
// do those of the next sequence.
template <class Config>
FMHA_DEVICE void load_values(const typename Config::Params& params, SharedStorage<Config>& shared) {
  const ForwardProblem& problem = params.problem;
  PipelineState<Config::kValueStages> state;
  LiveRowLoader loader(shared.unclean_values_loaded);
  ValueBuffers<Config> buffers(problem, shared);

  for (typename TileQueue<Config>::Position position;; position.advance()) {
    const auto& tile = shared.tiles.wait_for(position);
    if (!tile.exists()) break;
    if constexpr (Config::kSplitsUnevenly) load_q_through_values(params, shared, tile, state);
    const int batch = problem.value_batch.element_for(tile.place.batch);
    if constexpr (Config::may_have(kPagedKv)) {
      if (Config::is_paged(problem)) {
        const int size = Config::kIsMla ? problem.head_size : problem.value_size;
        const Pool pool = {problem.value, params.value, batch, Config::stored_columns(size), 0};
        using Block = typename Config::template Loaded<typename Config::ValueBlock>;
        PageLoader<Block, typename Config::Tile, kOfValues<Config>, Config::kParts>(problem.pages,
                                                                                    pool, tile)
            .run(
                shared.values, state, [](int) {},
                [&](int block) -> Barrier& { return buffers.acquire(state, tile, block); },
                [&](const auto& rows) {
                  gather_scales<Config>(problem.value_scales, shared.value_landing, state.stage(),
                                        rows);
                },
                [&] { buffers.pass_on(state); });
        continue;
      }
    }
    const KeyBlocks blocks = {tile.first_key + tile.blocks.first_key, tile.blocks.count};
    const int head = tile.place.key_head;
    // Plain blocks start at a live key.
    Range live = {0, tile.first_key + tile.visibility.live_keys().end};
    if constexpr (Config::kHasBlockRuns) live = tile.live_keys.from(-tile.first_key);
#pragma unroll 1
    for (int block = blocks.count - 1; block >= 0; --block, state.advance()) {
      const int first_key = Config::kHasBlockLists ? tile.first_key_of(block, Config::kBlockN)
                                                   : blocks.first_key_of(block, Config::kBlockN);
#pragma unroll 1
      for (int part = 0; part < Config::kParts; ++part) {
        if (part > 0) state.advance();
        const int column = Config::template first_column_of<typename Config::ValueBlock>(part);
        loader.load(shared.values[state.stage()], Config::map_of(params, params.value, part),
                    {batch, first_key, head, column}, live, problem.keys,
                    buffers.acquire(state, tile, block));
        buffers.pass_on(state);
      }
    }
  }
  if constexpr (Config::kIsPlanned) wait_for_gathers();
}

template <class Config>
FMHA_DEVICE void produce(const typename Config::Params& params, SharedStorage<Config>& shared,
                         int warp) {
  if (warp == 0) {
    if constexpr (Config::kIsPlanned) {
      load_planned_keys(params, shared);
    } else if (cute::elect_one_sync()) {
      schedule_and_load_keys(params, shared);
    }
  } else if (warp == 1) {
    load_values(params, shared);
  } else if (warp == 2) {
    if (cute::elect_one_sync()) load_queries(params, shared);
  } else if constexpr (Config::kHasBlockRuns) {
    follow_plan_in_block_runs(params, shared);
  } else if constexpr (Config::kIsPlanned) {
    follow_plan(params, shared);
  }
}

}  // namespace fmha::sm90_forward
