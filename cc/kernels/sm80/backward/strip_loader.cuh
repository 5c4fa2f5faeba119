// The loads of the streamed backward kernel. A stage holds two strips, and a step takes them in up
// to four phases, one for each GEMM but dQ's.
#pragma once

#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm80/backward/loads.cuh"

namespace fmha::sm80_backward {

enum class Phase {
  kQk,  // A strip each of K and Q.
  kDp,  // Of V and dO.
  kDv,  // Two of dO, within the slice.
  kDk,  // One each of K and Q, within the slice.
};

// It keeps all stages filling but the one in use. All threads call all of this.
template <class Config>
class StripLoader {
 public:
  using Operand = typename Config::Operand;
  static constexpr int kSliceStrips = Config::kSliceColumns / kStripColumns<Operand>;

  FMHA_DEVICE StripLoader(const Params& params, const BackwardTile& tile,
                          SharedStorage<Config>& shared)
      : params_(params), tile_(tile), shared_(shared) {
    if (threadIdx.x == 0) {
      const ForwardProblem& problem = params.problem.forward;
      shared.keys = key_source(problem, tile, problem.key, problem.key_batch,
                               problem.head_size * sizeof(Operand));
      shared.values = key_source(problem, tile, problem.value, problem.value_batch,
                                 problem.value_size * sizeof(Operand));
      shared.steps[0] = tile.first_step();
    }
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) {
      __syncthreads();
      start(stage);
    }
  }

  FMHA_DEVICE int strips_of(Phase phase) const {
    const ForwardProblem& problem = params_.problem.forward;
    const bool is_of_values = phase == Phase::kDp || phase == Phase::kDv;
    const int size = is_of_values ? problem.value_size : problem.head_size;
    const int columns =
        phase < Phase::kDv ? size : min(size - params_.first_column, Config::kSliceColumns);
    return ceil_div(columns, kStripColumns<Operand>);
  }

  // Goes on to the next stage. This waits for all threads, who must be done with the one before.
  FMHA_DEVICE Strip* advance(Phase phase) {
    Strip* const strips = shared_.stages[taken_ % Config::kStages];
    cp_async_wait<kAhead - 1>();
    if (phase != Phase::kDv && params_.problem.confines_nan())
      change_own_chunks(strips[0], [](uint4& chunk) { saturate<Operand>(chunk); });
    if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll
      for (int strip = 0; strip < 2; ++strip)
        change_own_chunks(strips[strip], [](uint4& chunk) { round_to_tf32(chunk); });
    }
    __syncthreads();
    start((taken_++ + kAhead) % Config::kStages);
    return strips;
  }

 private:
  static constexpr int kAhead = Config::kStages - 1;
  static constexpr Phase kLastPhase = Config::kComputesDk ? Phase::kDk : Phase::kDv;

  // One group of copies.
  FMHA_DEVICE void start(int stage) {
    const BackwardStep step = shared_.steps[steps_ % Config::kStages];
    if (step.block >= 0) copy(step, shared_.stages[stage]);
    cp_async_commit();
  }

  FMHA_DEVICE void copy(BackwardStep step, Strip* strips) {
    const StepSources& sources = shared_.sources;
    const Phase phase = Phase(place_ / kPhaseStride);
    const int in_phase = place_ % kPhaseStride;
    const int strip =
        in_phase + (phase < Phase::kDv ? 0 : params_.first_column / kStripColumns<Operand>);
    const QBlockStats& stats =
        sources.stats[step.head * params_.problem.scratch.q_blocks_per_head + step.block];
    const uint32_t thread = opaque(threadIdx.x);
    if (place_ == 0 && thread < sizeof(QBlockStats) / sizeof(uint4)) {
      cp_async(reinterpret_cast<uint4*>(shared_.stats + steps_ % Config::kStages) + thread,
               reinterpret_cast<const uint4*>(&stats) + thread, true);
    }

    if (phase != Phase::kDv) {
      const Range live = tile_.visibility.live_keys();
      copy_strip(strips[0], phase == Phase::kDp ? shared_.values : shared_.keys, strip,
                 [&](int index) {
                   const int key = tile_.first_key + copied_row(index, thread);
                   return live.contains(key) ? key : -1;
                 });
    }
    RowSource rows = phase == Phase::kDp || phase == Phase::kDv ? sources.dout : sources.queries;
    rows.first = row_address(rows.first, step.head, rows.bytes);
    const bool may_clear = params_.problem.confines_nan();
#pragma unroll 1
    for (int target = phase != Phase::kDv; target < 2; ++target) {
      copy_strip(strips[target], rows, strip + (phase == Phase::kDv ? target : 0), [&](int index) {
        const int row = copied_row(index, thread), token = step.block * Config::kBlockM + row;
        const float shift = may_clear ? __ldg(stats.shifts + stats_index(row)) : 0.f;
        return sources.live.contains(token) & !QBlockStats::must_clear(shift) ? token : -1;
      });
    }

    place_ += phase == Phase::kDv ? 2 : 1;
    if (place_ % kPhaseStride >= strips_of(phase)) end_phase(phase, step);
  }

  FMHA_DEVICE void end_phase(Phase phase, BackwardStep step) {
    const bool skips_one = (phase == Phase::kQk && !Config::kReadsValues) ||
                           (phase == Phase::kDp && !Config::kComputesDv);
    place_ = (int(phase) + 1 + skips_one) * kPhaseStride;
    if (phase != kLastPhase) return;
    if (!params_.scheduler.advance(step, tile_.blocks)) step.block = -1;
    place_ = 0, ++steps_;
    if (threadIdx.x == 0) shared_.steps[steps_ % Config::kStages] = step;
  }

  static constexpr int kPhaseStride = 32;  // More than a row's strips.

  const Params& params_;
  const BackwardTile& tile_;
  SharedStorage<Config>& shared_;
  uint32_t steps_ = 0, place_ = 0;  // What loads next: the step, and in it the phase and strip.
  uint32_t taken_ = 0;
};

}  // namespace fmha::sm80_backward
