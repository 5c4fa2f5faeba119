// The launches that all forward families share: split-KV's plan and combine, and the retry.
#pragma once

#include "kernels/instance.h"
#include "kernels/merge/instances.h"
#include "kernels/prepare/instances.h"
#include "runtime/sm_margin.h"

namespace fmha {

inline Images forward_step_images() {
  return {prepare::block_lists_image(), prepare::plan_image(1), merge::combine_image()};
}

inline const KernelImage& image_for(const ForwardProblem& problem, const Instance& kernel) {
  const bool is_inference = !problem.needs_residuals() && !problem.options.retry.is_running;
  return is_inference ? kernel.inference_image : kernel.image;
}

// Runs a kernel, and maybe its retry, between the plan and the combine. With `overlaps`, each of
// the three starts before the last has ended.
template <class Params>
Status launch_with_plan(const Instance& kernel, const Params& given, const Device& device,
                        cudaStream_t stream, bool overlaps) {
  Params params = given;
  const prepare::PlanParams plan = {params.problem, params.scheduler};
  const merge::CombineParams combine(plan.problem, plan.scheduler);
  const bool follows_decode = plan.problem.max_decode_queries > 0 && device.runs_hopper_kernels();
  FMHA_RETURN_IF_FAILED(
      launch(prepare::plan_image(plan.problem.sequence_count()), 1, &plan, stream, follows_decode));

  PlanHeader* const header = plan.scheduler.scratch.header;
  const bool may_retry = plan.problem.options.masks_pairs();
  params.problem.pages.saw_bad_page = &header->has_bad_pages;
  for (int attempt = 0; attempt <= may_retry; ++attempt) {
    params.tile_counter = header->tile_counter + attempt;
    params.problem.options.retry = {may_retry ? &header->needs_retry : nullptr, attempt > 0};
    const KernelImage& image = image_for(params.problem, kernel);
    const int num_ctas = plan.scheduler.num_ctas;
    const ScoreOptions& options = plan.problem.options;
    // A retry mostly ends at once, and so is not worth a margin.
    FMHA_RETURN_IF_FAILED(
        attempt == 0 ? launch_persistent(image, num_ctas, params, options, device, stream, overlaps)
                     : launch_with_tables(image, num_ctas, params, options, stream));
  }
  if (!plan.scheduler.needs_combine(plan.problem)) return {};
  // If it started early, it would wait on the margin's SMs.
  return launch(merge::combine_image(), 2 * device.num_sms, &combine, stream,
                overlaps && device.sm_margin == 0);
}

}  // namespace fmha
