// The Hopper forward kernel: persistent, with one producer warpgroup and one to three consumers.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "arch/dependent_launch.cuh"
#include "kernels/sm90/forward/consumer.cuh"
#include "kernels/sm90/forward/consumer_8bit.cuh"
#include "kernels/sm90/forward/consumer_tangent.cuh"
#include "kernels/sm90/forward/consumer_wide.cuh"
#include "kernels/sm90/forward/producer.cuh"
#include "kernels/sm90/forward/transpose_v.cuh"
#include "kernels/sm90/forward/widen.cuh"

namespace fmha::sm90_forward {

template <class Config>
FMHA_DEVICE void consume(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp) {
  using cutlass::arch::warpgroup_reg_alloc;
  if constexpr (Config::kConsumerWGs > 1 && !Config::kSplitsOutput)
    warpgroup_reg_alloc<Config::kConsumerRegisters>();
  if constexpr (Config::kSplitsOutput) {
    if (warp < kWarpgroupWarps) {
      warpgroup_reg_alloc<Config::kConsumerRegisters + Config::kRegistersToLeader>();
      Leader<Config>(problem, shared, warp).run();
    } else {
      warpgroup_reg_alloc<Config::kConsumerRegisters - Config::kRegistersToLeader>();
      Follower<Config>(problem, shared, warp).run();
    }
  } else if constexpr (Config::kHasTangents) {
    ConsumerTangent<Config>(problem, shared, warp).run();
  } else if constexpr (Config::kIs8Bit) {
    Consumer8Bit<Config>(problem, shared, warp).run();
  } else {
    Consumer<Config>(problem, shared, warp).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attention_forward(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);

  if (Config::kMayRetry && is_needless(params.problem.options.retry)) return;
  const int warp = warp_index();
  const bool is_paged = Config::kIsPlanned && params.problem.is_paged();
  if (warp == 0 && cute::elect_one_sync()) shared.initialize(is_paged);
  if (warp == 1 && cute::elect_one_sync()) {
    prefetch_tensor_map(params.query);
    if (!is_paged || params.problem.pages.box_rows > 1) {
      prefetch_tensor_map(params.key);
      prefetch_tensor_map(params.value);
    }
  }
  if (const int row = threadIdx.x - kWarpgroupThreads;
      is_below(row, Config::kWgTiles * kWgTileRows)) {
    const int wg_tile = row / kWgTileRows, row_in_wg_tile = row % kWgTileRows;
    shared.rows[wg_tile][row_in_wg_tile] =
        params.scheduler.row_in_tile(wg_tile, row_in_wg_tile, params.problem.query_heads);
  }
  if constexpr (Config::kSumsByMma) {
    if (warp == kWarpgroupWarps) shared.row_summer.fill();
  }
  if constexpr (Config::kHasLinearExp) {
    if (warp == kWarpgroupWarps) shared.bytes.score_offset.fill();
  }
  start_after_first_warp<Config::kThreads>(warp);
  if constexpr (Config::kIsPlanned) {
    allow_next_kernel();
    if (!params.follows_placeholder) wait_for_prior_kernel();
  }

  if (warp < kWarpgroupWarps) {
    if constexpr (Config::kConsumerWGs > 1)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    produce(params, shared, warp);
  } else if (Config::kConverts && warp >= (1 + Config::kConsumerWGs) * kWarpgroupWarps) {
    if constexpr (Config::kConverts)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if constexpr (Config::kIs8Bit)
      transpose_values(params.problem.options, shared, warp % kWarpgroupWarps);
    if constexpr (Config::kWidens)
      Widener<Config>(params.problem, shared, warp % kWarpgroupWarps).run();
  } else {
    consume(params.problem, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace fmha::sm90_forward
