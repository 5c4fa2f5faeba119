// The portable backward kernel: persistent, with one or two warpgroups that all load and compute.
//
// As on Hopper, S is transposed, with keys as rows. dQ is added atomically from registers to a
// cleared dq_accum.
#pragma once

#include "arch/sm_margin.cuh"
#include "kernels/sm80/backward/mainloop.cuh"
#include "kernels/sm80/backward/paired_mainloop.cuh"
#include "kernels/sm80/backward/streamed_mainloop.cuh"

namespace fmha::sm80_backward {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    attention_backward(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  if (Config::always_has(kFloat32) && params.problem.forward.heads_left.is_empty()) return;
  if (__syncthreads_or(vacates_sm(params.problem.forward.sm_margin))) return;
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);
  if constexpr (Config::kIsStreamed) {
    StreamedMainloop<Config>(params, shared).run();
  } else if constexpr (!Config::kIsPaired) {
    Mainloop<Config>(params, shared).run();
  } else if (warp_index() < kWarpgroupWarps) {
    PairedMainloop<Config, Role::kDk>(params, shared).run();
  } else {
    PairedMainloop<Config, Role::kDv>(params, shared).run();
  }
}

}  // namespace fmha::sm80_backward
