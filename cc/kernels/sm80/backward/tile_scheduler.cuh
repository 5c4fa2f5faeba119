// Claims the portable backward kernel's tiles, and cuts them into block runs.
#pragma once

#include "kernels/common/tile/backward/block_runs.cuh"
#include "kernels/sm80/backward/loads.cuh"

namespace fmha::sm80_backward {

// All threads call `work` with each, and sync around it.
template <class Config, class Work>
FMHA_DEVICE void for_each_block_run(const Params& params, SharedStorage<Config>& shared,
                                    Work work) {
  const BackwardProblem& problem = params.problem;
  for (uint32_t count = 0;; count = shared.block_runs_begun) {
    auto& tile = shared.tiles[Config::kHasBlockRuns ? count % 2 : 0];
    if constexpr (Config::kHasBlockRuns) {
      if (warp_index() == 0)
        find_next_block_run<kWarpgroupWarps>(problem, params.scheduler, shared.tiles, count);
    } else if (threadIdx.x == 0) {
      tile.init(atomicAdd(problem.scratch.tile_counter, 1), problem, params.scheduler,
                Config::kBlockM, Config::kBlockN);
    }
    if (threadIdx.x == 0 && tile.exists())
      shared.sources = sources_of<typename Config::Operand>(problem, tile);
    __syncthreads();
    if (!tile.exists()) return;
    if (threadIdx.x == 0) shared.block_runs_begun = count + 1;
    work(tile);
    __syncthreads();
  }
}

}  // namespace fmha::sm80_backward
