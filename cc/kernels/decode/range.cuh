// Finds a CTA's range of the batch's steps, with a thread for each sequence, or for a few.
#pragma once

#include "arch/block_scan.cuh"
#include "kernels/decode/config.cuh"

namespace fmha::decode {

// All threads call this. It fills in `has_steps`, and if that is true `schedule` and `start`.
template <class Config>
FMHA_DEVICE void find_range(const Params& params, SharedStorage<Config>& shared) {
  constexpr int kWarps = Config::kThreads / kWarpSize;
  const ForwardProblem& problem = params.problem;
  const DecodeBatch& batch = params.batch;
  const int warp = warp_index(), sequences = batch.sequences.end - batch.sequences.begin;
  const bool needs_all_warps = sequences > kWarpSize;
  if (warp > 0 && !needs_all_warps) return;
  const int each = ceil_div<uint32_t>(sequences, Config::kThreads);
  const int first = batch.sequences.begin + threadIdx.x * each;
  const int end = min(first + each, batch.sequences.end);
  const DecodeSequence own = first < end ? batch.at(problem, first) : DecodeSequence{};
  const auto for_others = [&](auto visit) {
#pragma unroll 1
    for (int sequence = first + 1; __builtin_expect(sequence < end, false); ++sequence)
      visit(sequence, batch.at(problem, sequence));
    __syncwarp();
  };
  const auto over_lanes = [](DecodeSurvey survey) -> DecodeSurvey {
    return {__reduce_add_sync(kAllLanes, survey.blocks),
            __reduce_max_sync(kAllLanes, survey.longest),
            __reduce_max_sync(kAllLanes, survey.queries)};
  };
  const auto of_warps = [&] {
    __syncthreads();
    return lane_index() < kWarps ? shared.of_warps[lane_index()] : int4{};
  };

  DecodeSurvey survey = {own.blocks(), own.blocks(), own.queries};
  for_others([&](int, const DecodeSequence& work) {
    survey = {survey.blocks + work.blocks(), max(survey.longest, work.blocks()),
              max(survey.queries, work.queries)};
  });
  survey = over_lanes(survey);
  if (needs_all_warps) {
    if (lane_index() == 0) reinterpret_cast<DecodeSurvey&>(shared.of_warps[warp]) = survey;
    const int4 other = of_warps();
    survey = over_lanes({other.x, other.y, other.z});
  }
  auto schedule = Config::Schedule::of(problem, batch, survey, params.scratch.rows);

  const auto steps_of = [&](const DecodeSequence& work) {
    return schedule.steps_for(work.blocks()) * (problem.key_heads >> schedule.head_bits);
  };
  int steps = steps_of(own);
  for_others([&](int, const DecodeSequence& work) { steps += steps_of(work); });
  int before = warp_inclusive_scan(steps) - steps, total = __reduce_add_sync(kAllLanes, steps);
  if (needs_all_warps) {
    if (lane_index() == 0) shared.of_warps[warp].w = total;
    const int other = of_warps().w;
    before += __reduce_add_sync(kAllLanes, lane_index() < warp ? other : 0),
        total = __reduce_add_sync(kAllLanes, other);
  }
  if (total > 0) schedule.share_out(problem, batch, total, survey.longest, params.scratch.rows);

  const int64_t cta_start = int64_t{blockIdx.x} * schedule.cta_steps;
  if (threadIdx.x == 0) shared.has_steps = cta_start < total, shared.schedule = schedule;
  DecodeStart start = {own, first, static_cast<int>(min<int64_t>(cta_start, total)) - before};
  const bool holds_start = is_below(start.skipped, steps);
  for_others([&](int sequence, const DecodeSequence& work) {
    if (start.skipped >= steps_of(start.work))
      start = {work, sequence, start.skipped - steps_of(start.work)};
  });
  if (holds_start) shared.start = start;
}

}  // namespace fmha::decode
