// dQ accumulation: two producer warps add each step's dQ to the float32 `dq_accum` in global
// memory, with TMA reductions. core/scheduler/backward_tile_scheduler.h gives the order.
#pragma once

#include "arch/atomics.cuh"
#include "arch/tma.cuh"
#include "kernels/sm90/backward/config.cuh"
#include "kernels/sm90/backward/params.h"

namespace fmha::sm90_backward {

// Says whether this tile is the first to write a block's sums, if any may be. It asks only once a
// chunk is staged, so that those who then wait for it never wait long.
FMHA_DEVICE bool claims_sums(int* additions, Barrier& staged, uint32_t phase) {
  constexpr int kClaimed = -1;
  if (read_count(additions) != 0) return false;
  staged.wait(phase);
  return atomicCAS(additions, 0, kClaimed) == 0;
}

template <class Config>
FMHA_DEVICE int64_t band_of(const BackwardProblem& problem, const BackwardTile& tile,
                            BackwardStep step) {
  return problem.band_index(tile.batch, tile.first_head + step.head, step.block * Config::kBands);
}

// 0 if the tile overwrites the block's sums. Otherwise, for sums in order, the count to wait for.
template <class Config>
FMHA_DEVICE int turn_of(const BackwardProblem& problem, const typename Config::Tile& tile,
                        BackwardStep step, Barrier& staged, uint32_t phase) {
  if constexpr (Config::kHasStretches) {
    if (problem.forward.reproducible) return tile.turn_at(problem.forward, step.block);
    return !claims_sums(problem.scratch.additions + band_of<Config>(problem, tile, step), staged,
                        phase);
  } else {
    // Clearing has taken the first turn.
    return tile.turn_at(step.block, Config::kBlockQueries, Config::kTileKeys) + problem.clears_sums;
  }
}

// One thread adds a step's chunks to the sums in global memory, when its tile's turn has come.
template <class Config>
FMHA_DEVICE void add_step(const BackwardProblem& problem, SharedMemory<Config>& shared,
                          const typename Config::Tile& tile, BackwardStep step, int writer,
                          uint32_t phase) {
  int turn = turn_of<Config>(problem, tile, step, shared.chunk_staged[writer][0], phase);
  const int64_t band = band_of<Config>(problem, tile, step);
  const bool in_order = problem.forward.reproducible;
  if (turn > 0) wait_for_copies(problem.scratch.additions + band, in_order ? turn : 1);
  const int stage = writer % Config::kSumStages;
#pragma unroll 1
  for (int chunk = 0; chunk < Config::kChunks; ++chunk) {
    shared.chunk_staged[writer][chunk].wait(phase);
    if (const int panel = chunk / Config::kBands; panel < problem.scratch.band_chunks) {
      store_or_add_floats(problem.scratch.chunk(band + chunk % Config::kBands, panel),
                          shared.chunks[stage][Config::buffer_of(chunk)], turn > 0);
    }
    shared.chunk_free[stage][Config::buffer_of(chunk)].arrive();
  }
  if constexpr (Config::kHasStretches) {
    if (in_order) turn = tile.rank();
  }
  if (in_order || turn == 0) set_count_after_copies(problem.scratch.additions + band, turn + 1);
}

// A step's round trips to L2 take longer than its products, so two threads take alternate steps.
template <class Config>
FMHA_DEVICE void write_query_gradients(const Parameters& parameters, SharedMemory<Config>& shared,
                                       int writer) {
  Cursor<kWriters> cursor;
  shared.for_each_tile([&](const auto& tile, Cursor<1>) {
    if (tile.blocks.empty()) return;
    BackwardStep step = tile.first_step();
#pragma unroll 1
    do {
      if (cursor.stage() == writer) {
        add_step(parameters.problem, shared, tile, step, writer, cursor.phase());
      }
      cursor.advance();
    } while (parameters.schedule.advance(step, tile.blocks));
  });
}

}  // namespace fmha::sm90_backward
