// The portable forward kernel: persistent, with four warps that all load and compute. A few blocks
// of threads share a multiprocessor, and fill each other's gaps.
#pragma once

#include "kernels/sm80/forward/mainloop.cuh"

namespace fmha::portable_forward {

template <class Config>
__global__ void __launch_bounds__(kWarpgroupThreads, Config::kResidents)
    attention_forward(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(shared_bytes);
  if (Config::kOptions != Scores::kPlain && is_needless(parameters.problem.options.retry)) return;
  if (const int row = threadIdx.x; row < Config::kSlabs * Config::kSlabRows) {
    shared.rows[row] = parameters.schedule.row_in_tile(
        row / Config::kSlabRows, row % Config::kSlabRows, parameters.problem.query_heads);
  }
  Worker<Config>(parameters, shared).run();
}

}  // namespace fmha::portable_forward
