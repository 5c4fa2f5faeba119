// The decode kernel. Each CTA finds its own range of the batch, and then streams it through a ring
// of stages. core/scheduler/decode_schedule.h says how the work is shared.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "arch/block_scan.cuh"
#include "kernels/decode/consumer.cuh"
#include "kernels/decode/producer.cuh"

namespace fmha::decode {

// All threads, each for a few neighbouring sequences. Returns whether the CTA has any steps.
template <class Config>
FMHA_DEVICE bool find_range(const Params& params, SharedStorage<Config>& shared) {
  const ForwardProblem& problem = params.problem;
  const int each = ceil_div(problem.sequence_count(), +Config::kThreads);
  const Range own = {int(threadIdx.x) * each,
                     min<int>((threadIdx.x + 1) * each, problem.sequence_count())};
  DecodeSurvey survey = {};
#pragma unroll 1
  for (int sequence = own.begin; sequence < own.end; ++sequence) {
    const DecodeSequence work = DecodeSequence::of(problem, sequence);
    survey = survey + DecodeSurvey{float(work.blocks()), work.blocks(),
                                   work.keys.empty() ? 0 : work.span.queries};
  }
  const int own_blocks = survey.longest;  // If it has one sequence, as mostly.
  survey = block_inclusive_scan(survey).total;
  auto schedule =
      Config::Schedule::of(problem, survey, gridDim.x, params.scratch.rows, Config::kBlockBytes);
  if (params.tune[0] >= 0)
    schedule.head_bits = min(params.tune[0], 3 - schedule.row_bits_for(schedule.split_rows));

  const auto steps_of = [&](int sequence) {
    const int blocks = each == 1 ? own_blocks : DecodeSequence::of(problem, sequence).blocks();
    return int64_t{schedule.steps_for(blocks)} * (problem.key_heads >> schedule.head_bits);
  };
  int64_t steps = 0;
#pragma unroll 1
  for (int sequence = own.begin; sequence < own.end; ++sequence) steps += steps_of(sequence);
  const auto [end, total] = block_inclusive_scan(steps);
  schedule.share_out(problem, total, survey.longest, Config::kBlockBytes);

  const int64_t first = blockIdx.x * schedule.cta_steps;
  if (end - steps <= first && first < end) {
    DecodeStart start = {own.begin, end - steps};
#pragma unroll 1
    for (; start.first_step + steps_of(start.sequence) <= first; ++start.sequence)
      start.first_step += steps_of(start.sequence);
    shared.start = start, shared.schedule = schedule;
  }
  __syncthreads();
  return first < total;
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    attention_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(shared_bytes);
  allow_next_kernel();
  if (threadIdx.x == Config::kThreads - 1) shared.initialize();
  const bool has_steps = find_range(params, shared);
  const int warp = warp_index();
  if (warp >= Config::kConsumerWarps) {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if (has_steps) Producer<Config>(params, shared, warp - Config::kConsumerWarps).run();
  } else {
    if constexpr (Config::kMovesRegisters)
      cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Epilogue<Config>(params, shared).write_idle_sequences();
    if (has_steps) Consumer<Config>(params, shared, warp).run();
    wait_for_prior_kernel();
  }
}

template <int kWarps, int kSharedBytes>
std::vector<Instance> instances_for() {
  std::vector<Instance> all;
  const auto add = [&](auto cache_bytes, auto head_size, auto value_size) {
    using Own = Config<cache_bytes(), head_size(), value_size(), kWarps, kSharedBytes>;
    static_assert(sizeof(SharedStorage<Own>) + 1024 <= kSharedBytes, "The scans have the rest.");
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
