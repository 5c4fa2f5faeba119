// dQ accumulation: two producer warps add each step's dQ to the float32 `dq_accum` in global
// memory, with TMA reductions. core/scheduler/backward_tile_scheduler.h gives the order.
#pragma once

#include "arch/atomics.cuh"
#include "arch/tma.cuh"
#include "kernels/sm90/backward/config.cuh"
#include "kernels/sm90/backward/params.h"

namespace fmha::sm90_backward {

// Says whether this tile is the first to write an M block's dq_accum, if any may be. It asks only
// once a chunk is staged, so that those who then wait for it never wait long.
FMHA_DEVICE bool claims_dq_accum(int* dq_semaphore, Barrier& staged, uint32_t phase) {
  constexpr int kClaimed = -1;
  if (semaphore_load(dq_semaphore) != 0) return false;
  staged.wait(phase);
  return atomicCAS(dq_semaphore, 0, kClaimed) == 0;
}

template <class Config>
FMHA_DEVICE int64_t q_block_of(const BackwardProblem& problem, const BackwardTile& tile,
                               BackwardStep step) {
  return problem.q_block_index(tile.batch, tile.first_head + step.head,
                               step.block * Config::kQBlocks);
}

// 0 if the tile overwrites the M block's dq_accum. Otherwise, in a reproducible pass, the semaphore
// value to wait for.
template <class Config>
FMHA_DEVICE int ticket_of(const BackwardProblem& problem, const typename Config::Tile& tile,
                          BackwardStep step, Barrier& staged, uint32_t phase) {
  if constexpr (Config::kHasBlockRuns) {
    if (problem.forward.reproducible) return tile.ticket_at(problem.forward, step.block);
    return !claims_dq_accum(problem.scratch.dq_semaphore + q_block_of<Config>(problem, tile, step),
                            staged, phase);
  } else {
    // Clearing has taken the first ticket.
    return tile.ticket_at(step.block, Config::kBlockM, Config::kBlockN) + problem.clears_dq_accum;
  }
}

// One thread adds a step's chunks to dq_accum, once the semaphore reaches its tile's ticket.
template <class Config>
FMHA_DEVICE void accumulate_step_dq(const BackwardProblem& problem, SharedStorage<Config>& shared,
                                    const typename Config::Tile& tile, BackwardStep step,
                                    int writer, uint32_t phase) {
  int ticket = ticket_of<Config>(problem, tile, step, shared.chunk_staged[writer][0], phase);
  const int64_t q_block = q_block_of<Config>(problem, tile, step);
  const bool in_order = problem.forward.reproducible;
  if (ticket > 0)
    semaphore_wait_for_tma(problem.scratch.dq_semaphore + q_block, in_order ? ticket : 1);
  const int stage = writer % Config::kDqStages;
  // As a loop, its counters would spill, and head size 256 would lose 4%.
#pragma unroll
  for (int chunk = 0; chunk < Config::kChunks; ++chunk) {
    shared.chunk_staged[writer][chunk].wait(phase);
    fence_proxy_async();  // In the consumers, it would wait for their stores.
    if (const int atom = chunk / Config::kQBlocks; atom < problem.scratch.chunks_per_q_block) {
      store_or_add_floats(problem.scratch.chunk(q_block + chunk % Config::kQBlocks, atom),
                          shared.chunks[stage][Config::buffer_of(chunk)], ticket > 0);
    }
    shared.chunk_free[stage][Config::buffer_of(chunk)].arrive();
  }
  if constexpr (Config::kHasBlockRuns) {
    if (in_order) ticket = tile.rank();
  }
  if (in_order || ticket == 0)
    semaphore_store_after_tma(problem.scratch.dq_semaphore + q_block, ticket + 1);
}

// A step's round trips to L2 take longer than its GEMMs, so two threads take alternate steps.
template <class Config>
FMHA_DEVICE void accumulate_dq(const Params& params, SharedStorage<Config>& shared, int writer) {
  const BackwardProblem& problem = params.problem;
  PipelineState<kWriters> state;
  shared.for_each_tile([&](const auto& tile, PipelineState<1>) {
    if (!tile.blocks.empty()) {
      BackwardStep step = tile.first_step();
#pragma unroll 1
      do {
        if (state.stage() == writer) {
          accumulate_step_dq(problem, shared, tile, tile.with_m_block(step), writer, state.phase());
        }
        state.advance();
      } while (params.scheduler.advance(step, tile.blocks));
    }
    if (!Config::kHasBlockRuns && problem.overlap.exists()) {
      semaphore_arrive_after_tma(problem.overlap.accumulated +
                                 problem.head_range_of(tile.batch, tile.first_head));
    }
  });
}

}  // namespace fmha::sm90_backward
