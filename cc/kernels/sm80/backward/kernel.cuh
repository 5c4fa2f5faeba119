// The portable backward kernel: persistent, with four warps of 16 keys that all load and compute.
//
// As on Hopper, scores have keys as rows. The query gradient is added from registers to cleared
// sums.
#pragma once

#include "kernels/sm80/backward/mainloop.cuh"

namespace fmha::portable_backward {

template <class Config>
__global__ void __launch_bounds__(kWarpgroupThreads, Config::kResidents)
    attention_backward(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Worker<Config>(parameters, *reinterpret_cast<SharedMemory<Config>*>(shared_bytes)).run();
}

}  // namespace fmha::portable_backward
