// The kernels that combine attention states.
#pragma once

#include "core/scheduler/merge_plan.h"
#include "core/scheduler/split_kv_plan.h"
#include "kernels/kernel_image.h"

namespace fmha::merge {

struct Parameters {
  MergeProblem problem;
  MergePlan plan;
};

KernelImage image_for(DataType part_type, const MergePlan& plan);
Images all_images();

struct FinishParameters {
  ForwardProblem problem;
  PlannedSchedule schedule;
  MergeProblem parts;

  FinishParameters(const ForwardProblem& problem, const PlannedSchedule& schedule)
      : problem(problem), schedule(schedule), parts{} {
    parts.size = problem.value_size;
    parts.inner = Divisor(problem.query_heads);
    parts.is_stacked = true;
    parts.outs[0] = schedule.scratch.part_outs;
    parts.lses[0] = schedule.scratch.part_lses;
    parts.lse_lows = PlanScratch::lows_of(problem, schedule.scratch.part_lses);
    parts.lse = problem.lse;
  }
};

// Ends a planned forward pass. It takes any number of blocks.
KernelImage finish_image();

}  // namespace fmha::merge
