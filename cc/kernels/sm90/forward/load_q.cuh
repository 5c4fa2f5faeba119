// The producer's TMA loads of Q in the Hopper forward kernel.
#pragma once

#include "arch/tma.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

FMHA_DEVICE BoxOrigin queries_at(const ForwardProblem& problem, TilePlace place, int first_query) {
  return {place.batch, first_query + place.first_token,
          place.first_head + place.key_head * problem.query_gap};
}

template <class Config>
FMHA_DEVICE void load_q_tiles(const typename Config::Params& params, SharedStorage<Config>& shared,
                              BoxOrigin first, PipelineState<Config::kQueryStages> state,
                              int part = 0) {
  const CUtensorMap& map = Config::map_of(params, params.query, part);
  const int wg_tile_tokens = params.scheduler.wg_tile_tokens;
  const int rows = wg_tile_tokens * params.scheduler.pack_heads.value();
  const auto origin_of = [&](int wg_tile) {
    return BoxOrigin{first.batch, first.token + wg_tile * wg_tile_tokens, first.head,
                     Config::kFirstQueryColumn};
  };
  if constexpr (Config::kQueryStages == 1 + Config::kHasTangents) {
    // The only buffer comes free just before it is needed again: too late to go to memory.
    if (state.count() > 0) {
      for (int wg_tile = 0; wg_tile < Config::kWgTiles; ++wg_tile) {
        tma_prefetch_tile<typename Config::QueryTile>(map, origin_of(wg_tile));
      }
    }
  }
#pragma unroll 1
  for (int wg_tile = 0; wg_tile < Config::kWgTiles; ++wg_tile) {
    tma_load_tile(shared.queries[wg_tile][state.stage()], rows, map, origin_of(wg_tile),
                  CacheHint::EVICT_FIRST, shared.query_pipelines[wg_tile].acquire(state));
  }
}

// A whole warp. The columns that MLA's leader holds in registers pass through a buffer of V's.
template <class Config>
FMHA_DEVICE void load_q_through_values(const typename Config::Params& params,
                                       SharedStorage<Config>& shared,
                                       const typename Config::Tile& tile,
                                       PipelineState<Config::kValueStages>& state) {
  static_assert(Config::kBlockN == kWgTileRows);
  Barrier& full = shared.value_pipeline.acquire(state);
  if (cute::elect_one_sync()) {
    tma_load_tile(shared.values[state.stage()],
                  params.scheduler.wg_tile_tokens * params.scheduler.pack_heads.value(),
                  params.query, queries_at(params.problem, tile.place, tile.first_query),
                  CacheHint::EVICT_FIRST, full);
  } else {
    full.arrive();
  }
  __syncwarp();
  state.advance();
}

// One thread.
template <class Config>
FMHA_DEVICE void load_queries(const typename Config::Params& params,
                              SharedStorage<Config>& shared) {
  PipelineState<Config::kQueryStages> state;
  typename TileQueue<Config>::Position position;
  if constexpr (!Config::kIsPlanned) {
    // After the first announcement, they would queue behind all stages of keys and values.
    const TilePlace place = params.scheduler.place_of(blockIdx.x);
    load_q_tiles(params, shared, queries_at(params.problem, place, 0), state);
    state.advance();
    position.advance();
  }
  for (;; position.advance()) {
    const auto& tile = shared.tiles.wait_for(position);
    if (!tile.exists()) return;
    const bool is_first = tile.starts_its_rows();
    const BoxOrigin origin = queries_at(params.problem, tile.place, tile.first_query);
    // No one waits for this thread during later block runs, so the ring could otherwise lap it.
    if constexpr (Config::kHasBlockRuns) shared.next_tile_wanted.arrive();
    if (!is_first) continue;
#pragma unroll 1
    for (int part = 0; part <= Config::kHasTangents; ++part, state.advance())
      load_q_tiles(params, shared, origin, state, part);
  }
}

}  // namespace fmha::sm90_forward
