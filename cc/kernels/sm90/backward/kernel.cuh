// The Hopper backward kernel: persistent, with one copying warpgroup and two that compute.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/backward/mainloop.cuh"
#include "kernels/sm90/backward/producer.cuh"

namespace fmha::sm90_backward {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attention_backward(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(shared_bytes);

  const int warp = warp_index();
  if (warp == 0 && cute::elect_one_sync()) shared.initialize();
  if (warp == 1 && cute::elect_one_sync()) {
    prefetch_tensor_map(parameters.key), prefetch_tensor_map(parameters.query);
    prefetch_tensor_map(parameters.value), prefetch_tensor_map(parameters.out_gradient);
  }
  start_after_first_warp<Config::kThreads>(warp);

  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    produce(parameters, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    const int consumer_warp = warp - kWarpgroupWarps;
    if constexpr (Config::kPlan != Plan::kRoles) {
      Consumer<Config, Role::kBoth>(parameters, shared, consumer_warp).run();
    } else if (consumer_warp < kWarpgroupWarps) {
      Consumer<Config, Role::kValues>(parameters, shared, consumer_warp).run();
    } else {
      Consumer<Config, Role::kKeys>(parameters, shared, consumer_warp).run();
    }
  }
}

}  // namespace fmha::sm90_backward
