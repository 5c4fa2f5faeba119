// Loads the queries of the Hopper forward kernel, with one thread.
#pragma once

#include "arch/tma.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

FMHA_DEVICE BoxOrigin queries_at(const ForwardProblem& problem, TilePlace place, int first_query) {
  return {place.batch, first_query + place.first_token,
          place.first_head + place.key_head * problem.query_gap};
}

template <class Config>
FMHA_DEVICE void load_slabs(const typename Config::Parameters& parameters,
                            SharedMemory<Config>& shared, BoxOrigin first,
                            Cursor<Config::kQueryStages> cursor) {
  const int slab_tokens = parameters.schedule.slab_tokens;
  const int rows = slab_tokens * parameters.schedule.pack_heads.value();
  const auto origin_of = [&](int slab) {
    return BoxOrigin{first.batch, first.token + slab * slab_tokens, first.head};
  };
  if constexpr (Config::kQueryStages == 1) {
    // The only buffer comes free just before it is needed again: too late to go to memory.
    if (cursor.count() > 0) {
      for (int slab = 0; slab < Config::kSlabs; ++slab) {
        prefetch_panels<typename Config::QuerySlab>(parameters.query, origin_of(slab));
      }
    }
  }
#pragma unroll 1
  for (int slab = 0; slab < Config::kSlabs; ++slab) {
    load_panels(shared.queries[slab][cursor.stage()], rows, parameters.query, origin_of(slab),
                CacheHint::EVICT_FIRST, shared.query_pipelines[slab].acquire(cursor));
  }
}

template <class Config>
FMHA_DEVICE void load_queries(const typename Config::Parameters& parameters,
                              SharedMemory<Config>& shared) {
  Cursor<Config::kQueryStages> cursor;
  typename TileQueue<Config>::Position position;
  if constexpr (!Config::kIsPlanned) {
    // After the first announcement, they would queue behind all stages of keys and values.
    const TilePlace place = parameters.schedule.place_of(blockIdx.x);
    load_slabs(parameters, shared, queries_at(parameters.problem, place, 0), cursor);
    cursor.advance();
    position.advance();
  }
  for (;; position.advance()) {
    const auto& tile = shared.tiles.wait_for(position);
    if (!tile.exists()) return;
    const bool is_first = tile.starts_its_rows();
    const BoxOrigin origin = queries_at(parameters.problem, tile.place, tile.first_query);
    // No one waits for this thread during later stretches, so the ring could otherwise lap it.
    if constexpr (Config::kHasStretches) shared.next_tile_wanted.arrive();
    if (!is_first) continue;
    load_slabs(parameters, shared, origin, cursor);
    cursor.advance();
  }
}

}  // namespace fmha::sm90_forward
