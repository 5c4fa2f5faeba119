// Claims the portable forward kernel's tiles, and cuts them into block runs.
#pragma once

#include "arch/sm_margin.cuh"
#include "kernels/common/tile/forward/plan_reader.cuh"
#include "kernels/sm80/forward/config.cuh"

namespace fmha::sm80_forward {

// A whole warp. Its first lane calls `start_tile` for a new tile.
template <class Config, class StartTile>
FMHA_DEVICE void find_block_run(const Params& params, TileState<Config>& state, bool is_first,
                                StartTile start_tile) {
  constexpr bool kIsPlain = !Config::may_have(kRowTable);
  const ForwardProblem& problem = params.problem;
  const PlannedTileScheduler& scheduler = params.scheduler;
  auto& block_runs = state.block_runs;
  if (is_first || any_lane(block_runs.latest().is_last)) {
    if (!is_first && any_lane(vacates_sm(problem.sm_margin))) {
      if (lane_index() == 0) state.has_ended = true;
      return;
    }
    const PlanEntry* const entries = scheduler.scratch.entries;
    int index = is_first ? blockIdx.x : claim_tile(params.tile_counter);
    if constexpr (Config::kIsStreamed) {
      const int slices = ceil_div(problem.value_size, Config::kSliceColumns);
      if (lane_index() == 0) state.slice = index % slices;
      index /= slices;
    }
    const int entry = find_entry(entries, is_first ? 0 : state.entry, index);
    const bool exists = any_lane(entries[entry].num_splits > 0);
    if (lane_index() == 0) state.entry = entry, state.has_ended = !exists;
    if (!exists) return;
    if (kIsPlain || !problem.options.rows) {
      block_runs.take_whole(index, entries[entry], problem, scheduler);
    } else {
      block_runs.start(index, entries[entry], problem, scheduler);
    }
    if (lane_index() == 0) start_tile();
  } else {
    block_runs.mark_as_begun();
  }
  if constexpr (!kIsPlain) block_runs.next(problem, scheduler);
}

}  // namespace fmha::sm80_forward
