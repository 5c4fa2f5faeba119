// The kernels that merge attention states: the public merge, and split-KV's combine.
#pragma once

#include "core/scheduler/merge_plan.h"
#include "core/scheduler/planned_tile_scheduler.h"
#include "kernels/kernel_image.h"

namespace fmha::merge {

struct Params {
  MergeProblem problem;
  MergePlan plan;
};

KernelImage image_for(DataType part_type, const MergePlan& plan);
Images all_images();

struct CombineParams {
  ForwardProblem problem;
  PlannedTileScheduler scheduler;
  MergeProblem parts;

  CombineParams(const ForwardProblem& problem, const PlannedTileScheduler& scheduler)
      : problem(problem), scheduler(scheduler), parts{} {
    parts.size = problem.value_size;
    parts.inner = FastDivmod(problem.query_heads);
    parts.is_stacked = true;
    parts.outs[0] = scheduler.scratch.out_partials;
    parts.lses[0] = scheduler.scratch.lse_partials;
    parts.lse_lows = PlanScratch::lows_of(problem, scheduler.scratch.lse_partials);
    parts.lse = problem.lse;
  }
};

// Ends a planned forward pass. It takes any number of CTAs.
KernelImage combine_image();

}  // namespace fmha::merge
