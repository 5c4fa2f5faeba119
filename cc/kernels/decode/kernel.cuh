// The decode kernel. Each CTA finds its own range of the batch, and then streams it through a ring
// of stages. core/scheduler/decode_schedule.h says how the work is shared.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/decode/consumer.cuh"
#include "kernels/decode/idle.cuh"
#include "kernels/decode/producer.cuh"
#include "kernels/decode/range.cuh"

namespace fmha::decode {

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    attention_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);
  allow_next_kernel();
  const int warp = warp_index();
  if (warp == Config::kConsumerWarps) shared.initialize();
  find_range(params, shared);
  __syncthreads();
  const bool has_steps = shared.has_steps;
  if (warp >= Config::kConsumerWarps) {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (has_steps) Producer<Config>(params, shared, warp - Config::kConsumerWarps).run();
    write_idle_sequences(params, warp - Config::kConsumerWarps, Config::kProducerWarps);
    cp_async_commit(), cp_async_wait<0>();
  } else {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    if (has_steps) Consumer<Config>(params, shared, warp).run();
    wait_for_prior_kernel();
  }
}

template <int kWarps, int kSharedBytes>
std::vector<Instance> instances_for() {
  std::vector<Instance> all;
  const auto add = [&](auto cache_bytes, auto head_size, auto value_size) {
    using Own = Config<cache_bytes(), head_size(), value_size(), kWarps, kSharedBytes>;
    static_assert(sizeof(SharedStorage<Own>) <= kSharedBytes);
    all.push_back({head_size, value_size, Own::kIsMla, cache_bytes,
                   Own::Schedule::kMaxUnsplitSteps * Own::Schedule::kStageKeys,
                   image_of(&attention_decode<Own>, Own::kThreads, sizeof(SharedStorage<Own>))});
  };
  const auto add_types = [&](auto... sizes) {
    add(cute::Int<2>{}, sizes...), add(cute::Int<1>{}, sizes...);
  };
  add_types(cute::Int<64>{}, cute::Int<64>{});
  add_types(cute::Int<128>{}, cute::Int<128>{});
  add_types(cute::Int<256>{}, cute::Int<256>{});
  add_types(cute::Int<512>{}, cute::Int<512>{});
  add_types(cute::Int<kMaxMlaHeadSize>{}, cute::Int<kMaxMlaValueSize>{});
  return all;
}

}  // namespace fmha::decode
