// The Hopper backward kernel for head sizes over 256: persistent, with one producer warpgroup and
// two consumers. Their registers hold one gradient, so a launch each makes dV, dK and dQ.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/wide_backward/consumer.cuh"
#include "kernels/sm90/wide_backward/producer.cuh"
#include "kernels/sm90/wide_backward/tile_scheduler.cuh"

namespace fmha::sm90_wide_backward {

// Calls `run` with the launch's role as a constant.
template <class Run>
FMHA_DEVICE void with_role(Role role, Run run) {
  if (role == Role::kDv) {
    run(std::integral_constant<Role, Role::kDv>());
  } else if (role == Role::kDk) {
    run(std::integral_constant<Role, Role::kDk>());
  } else {
    run(std::integral_constant<Role, Role::kDq>());
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attention_backward(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);

  const int warp = warp_index(), warp_in_group = warp % kWarpgroupWarps;
  if (warp == 0 && cute::elect_one_sync()) shared.initialize(params.role);
  if (warp == 1 && cute::elect_one_sync()) {
    prefetch_tensor_map(params.key), prefetch_tensor_map(params.query);
    prefetch_tensor_map(params.value), prefetch_tensor_map(params.dout);
  }
  start_after_first_warp<Config::kThreads>(warp);

  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    with_role(params.role, [&](auto role) FMHA_INLINE {
      if (warp == 0) TileScheduler<Config>(params, shared).template run<role.value>();
      if (warp == 1) Producer<Config, role.value>(params, shared, 0).load_streams();
      if (warp == 2) Producer<Config, role.value>(params, shared, 1).load_residents();
    });
  } else if (warp < 2 * kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<Config::kLeaderRegisters>();
    with_role(params.role, [&](auto role) FMHA_INLINE {
      Consumer<Config, role.value, kLeader>(params, shared, warp_in_group).run();
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kFollowerRegisters>();
    with_role(params.role, [&](auto role) FMHA_INLINE {
      Consumer<Config, role.value, kFollower>(params, shared, warp_in_group).run();
    });
  }
}

}  // namespace fmha::sm90_wide_backward
