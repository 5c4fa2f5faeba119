// The portable forward kernel: persistent, with four warps that all load and compute. A few CTAs
// share an SM, and fill each other's gaps.
#pragma once

#include "kernels/sm80/forward/mainloop.cuh"
#include "kernels/sm80/forward/streamed_mainloop.cuh"

namespace fmha::sm80_forward {

template <class Config>
__global__ void __launch_bounds__(kWarpgroupThreads, Config::kCtasPerSm)
    attention_forward(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);
  if (Config::may_have(kRowTable) && is_needless(params.problem.options.retry)) return;
  if (Config::always_has(kFloat32) && params.problem.heads_left.is_empty()) return;
  if (const int row = threadIdx.x; row < Config::kWgTiles * Config::kWgTileRows) {
    shared.tile.rows[row] = params.scheduler.row_in_tile(
        row / Config::kWgTileRows, row % Config::kWgTileRows, params.problem.query_heads);
  }
  std::conditional_t<Config::kIsStreamed, StreamedMainloop<Config>, Mainloop<Config>>(params,
                                                                                      shared)
      .run();
}

}  // namespace fmha::sm80_forward
