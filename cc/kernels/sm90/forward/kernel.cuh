// The Hopper forward kernel: persistent, with one loading warpgroup and one to three that compute.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/forward/consumer.cuh"
#include "kernels/sm90/forward/consumer_8bit.cuh"
#include "kernels/sm90/forward/consumer_mla.cuh"
#include "kernels/sm90/forward/producer.cuh"
#include "kernels/sm90/forward/transpose_v.cuh"

namespace fmha::sm90_forward {

template <class Config>
using ConsumerFor =
    std::conditional_t<Config::kIsLatent, LatentConsumer<Config>,
                       std::conditional_t<Config::kIs8Bit, ByteConsumer<Config>, Consumer<Config>>>;

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attention_forward(const __grid_constant__ typename Config::Parameters parameters) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(shared_bytes);

  if (Config::kMayRetry && is_needless(parameters.problem.options.retry)) return;
  const int warp = warp_index();
  const bool is_paged = Config::kIsPlanned && parameters.problem.is_paged();
  if (warp == 0 && cute::elect_one_sync()) shared.initialize(is_paged);
  if (warp == 1 && cute::elect_one_sync()) {
    prefetch_tensor_map(parameters.query);
    if (!is_paged || parameters.problem.pages.box_rows > 1) {
      prefetch_tensor_map(parameters.key);
      if (!Config::kIsLatent) prefetch_tensor_map(parameters.value);
    }
  }
  if (const int row = threadIdx.x - kWarpgroupThreads; is_below(row, Config::kSlabs * kSlabRows)) {
    const int slab = row / kSlabRows, row_in_slab = row % kSlabRows;
    shared.rows[slab][row_in_slab] =
        parameters.schedule.row_in_tile(slab, row_in_slab, parameters.problem.query_heads);
  }
  if constexpr (Config::kSumsByProduct) {
    if (warp == kWarpgroupWarps) shared.row_summer.fill();
  }
  start_after_first_warp<Config::kThreads>(warp);

  if (warp < kWarpgroupWarps) {
    if constexpr (Config::kConsumers > 1)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    produce(parameters, shared, warp);
  } else if (Config::kIs8Bit && warp >= (1 + Config::kConsumers) * kWarpgroupWarps) {
    if constexpr (Config::kIs8Bit) {
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
      transpose_values(parameters.problem.options, shared, warp % kWarpgroupWarps);
    }
  } else {
    if constexpr (Config::kConsumers > 1)
      cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    ConsumerFor<Config>(parameters.problem, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace fmha::sm90_forward
