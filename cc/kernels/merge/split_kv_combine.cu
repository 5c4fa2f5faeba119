// The split-KV combine kernel. It merges the partials of split sequences, and also writes the rows
// that had no tile, and those of sequences with a bad page.
#include "arch/dependent_launch.cuh"
#include "kernels/merge/bad_pages.cuh"
#include "kernels/merge/instances.h"
#include "kernels/merge/partial.cuh"

namespace fmha::merge {
namespace {

constexpr int kVector = 4, kInFlight = 4;
constexpr int kWarpColumns = kWarpSize * kMergeVectors * kVector;

// A row's columns fit one warp, except with MLA, and its KV splits go over as many lanes as can be
// kept busy.
FMHA_DEVICE MergePlan plan_for(int size, int num_splits) {
  MergePlan plan = {kVector, kInFlight, 0, 0, 0, 1};
  while (kMergeVectors * plan.column_step() < min(size, kWarpColumns)) ++plan.column_bits;
  while (plan.block_rows() > 1 && plan.part_lanes() * kInFlight < num_splits) ++plan.part_bits;
  return plan;
}

FMHA_DEVICE void store_columns(const ForwardProblem& problem, uint32_t row, int column,
                               const float (&values)[kVector]) {
  const int64_t index = int64_t{row} * problem.value_size + column;
  if (problem.out_low) {
    float lows[kVector];
#pragma unroll
    for (int each = 0; each < kVector; ++each) {
      const float value = values[each];
      lows[each] = value - (problem.out_type == DataType::kFloat16 ? float(Float16(value))
                                                                   : float(Bfloat16(value)));
    }
    store_rounded(static_cast<Bfloat16*>(problem.out_low) + index, lows);
  }
  if (problem.out_type != DataType::kE4m3) {
    return store_rounded(problem.out_type, problem.out, index, values);
  }
  const uint32_t heads = problem.query_heads,
                 head = row / heads / problem.queries * heads + row % heads;
  const float factor = problem.out_scales ? __fdividef(1.f, problem.out_scales[head]) : 1.f;
  static_cast<uint32_t*>(problem.out)[index / kVector] =
      pack_e4m3(values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor);
}

FMHA_DEVICE void combine_splits(const CombineParams& params, const PlanHeader& header, int offset) {
  const ForwardProblem& problem = params.problem;
  const MergePlan plan = plan_for(problem.value_size, header.max_splits);
  const int rows = header.split_tokens * problem.query_heads;
  for (int block = blockIdx.x; block * plan.block_rows() < rows; block += gridDim.x) {
    MergePlan::Thread thread = plan.thread_at(block, 0, threadIdx.x);
    thread.first_column += offset;
    const auto [index, head] = params.parts.inner.divmod(thread.row);
    const SplitToken split =
        thread.row < rows ? params.scheduler.scratch.split_tokens[index] : SplitToken{};
    const MergeProblem::Row row = {{split.first_partial, split.first_partial + split.num_splits},
                                   head};
    auto partial = gather<float, kVector, kInFlight, Lse>(params.parts, plan, row, thread.part_lane,
                                                          thread.first_column);
    reduce_part_lanes(partial, plan, thread.part_lane);
    if (thread.row >= rows || thread.part_lane > 0) continue;

    partial.normalize();
    const int64_t result = problem.row_index(0, split.token, head);
    if (thread.first_column == 0) {
      const Lse lse = partial.lse();
      problem.lse[result] = lse.high;
      if (problem.lse_low) problem.lse_low[result] = lse.low;
    }
#pragma unroll
    for (int vector = 0; vector < kMergeVectors; ++vector) {
      const int column = thread.first_column + vector * plan.column_step();
      if (column >= problem.value_size) continue;
      store_columns(problem, result, column, partial.values[vector]);
    }
  }
}

// `thread` counts among the `threads` that share these tokens. `sinks` may be null.
FMHA_DEVICE void write_empty(const ForwardProblem& problem, int element, Range tokens,
                             const float* sinks, int thread, int threads) {
  const int64_t begin = problem.row_index(element, tokens.begin, 0);
  const int64_t end = problem.row_index(element, tokens.end, 0);
  const int row_chunks = problem.value_size * bytes_of(problem.out_type) / sizeof(uint4);
  for (int64_t row = begin + thread; row < end; row += threads) {
    const uint32_t heads = problem.query_heads;
    problem.lse[row] =
        sinks ? sinks[element * heads + static_cast<uint32_t>(row) % heads] : -INFINITY;
    if (problem.lse_low) problem.lse_low[row] = 0.f;
  }
  for (int64_t chunk = begin * row_chunks + thread; chunk < end * row_chunks; chunk += threads) {
    static_cast<uint4*>(problem.out)[chunk] = {};
    if (problem.out_low) static_cast<uint4*>(problem.out_low)[chunk] = {};
  }
}

// A warp for each sequence. The last warps go first, since the first CTAs have rows to combine.
FMHA_DEVICE void empty_idle_sequences(const ForwardProblem& problem,
                                      const PlannedTileScheduler& scheduler) {
  const int warps = gridDim.x * (kMergeThreads / kWarpSize);
  const int warp = warps - 1 - (blockIdx.x * kMergeThreads + threadIdx.x) / kWarpSize;
  for (int sequence = warp; sequence < problem.sequence_count(); sequence += warps) {
    const Span span = problem.span_of(sequence);
    if (span.falls() || problem.is_for_decode_kernel(span) ||
        !scheduler.is_idle(span, problem.visibility(sequence, span)))
      continue;
    write_empty(problem, problem.element_of(sequence),
                {span.first_query, span.first_query + span.queries}, problem.sinks, lane_index(),
                kWarpSize);
  }
}

// The rows before the first offset, and from the last on.
FMHA_DEVICE void empty_spare_rows(const ForwardProblem& problem, const PlanHeader& header) {
  const int shares = max<int>(gridDim.x / problem.batch, 1);
  for (int unit = blockIdx.x; unit < problem.batch * shares; unit += gridDim.x) {
    const int element = unit / shares, thread = unit % shares * kMergeThreads + threadIdx.x;
    const Offsets& offsets = problem.query_offsets;
    const Range used =
        header.offsets_fall ? Range{} : Range{offsets.first(element), offsets.total(element)};
    write_empty(problem, element, {0, used.begin}, nullptr, thread, shares * kMergeThreads);
    write_empty(problem, element, {used.end, problem.queries}, nullptr, thread,
                shares * kMergeThreads);
  }
}

__global__ void __launch_bounds__(kMergeThreads, 3)
    attention_combine(const __grid_constant__ CombineParams params) {
  wait_for_prior_kernel();
  const PlanHeader header = *params.scheduler.scratch.header;
  empty_idle_sequences(params.problem, params.scheduler);
  if (params.problem.query_offsets.values) empty_spare_rows(params.problem, header);
#pragma unroll 1
  for (int offset = 0; offset < params.problem.value_size; offset += kWarpColumns) {
    combine_splits(params, header, offset);
  }
  if (header.has_bad_pages && params.problem.pages.spoils_bad_sequences) {
    spoil_bad_sequences(params.problem, &params.scheduler.scratch.header->ctas_finished);
  }
}

}  // namespace

KernelImage combine_image() { return image_of(&attention_combine, kMergeThreads); }

}  // namespace fmha::merge
