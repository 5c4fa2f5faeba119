// The Hopper backward kernel: persistent, with one producer warpgroup and two consumers.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "arch/dependent_launch.cuh"
#include "kernels/sm90/backward/mainloop.cuh"
#include "kernels/sm90/backward/producer.cuh"

namespace fmha::sm90_backward {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attention_backward(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);

  const int warp = warp_index();
  if (warp == 0 && cute::elect_one_sync()) shared.initialize();
  if (warp == 1 && cute::elect_one_sync()) {
    prefetch_tensor_map(params.key), prefetch_tensor_map(params.query);
    prefetch_tensor_map(params.value), prefetch_tensor_map(params.dout);
  }
  start_after_first_warp<Config::kThreads>(warp);
  if constexpr (!Config::kHasBlockRuns) allow_next_kernel();

  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    // The other warps wait for this one's tiles.
    const bool waits = !Config::kHasBlockRuns && warp == 0;
    if (waits && !params.problem.overlap.exists() && !params.follows_placeholder)
      wait_for_prior_kernel();
    produce(params, shared, warp);
    if (waits) wait_for_prior_kernel();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    const int consumer_warp = warp - kWarpgroupWarps;
    if constexpr (Config::kWgSchedule != WgSchedule::kRoles) {
      Mainloop<Config, Role::kBoth>(params, shared, consumer_warp).run();
    } else if (consumer_warp < kWarpgroupWarps) {
      Mainloop<Config, Role::kDv>(params, shared, consumer_warp).run();
    } else {
      Mainloop<Config, Role::kDk>(params, shared, consumer_warp).run();
    }
  }
}

}  // namespace fmha::sm90_backward
