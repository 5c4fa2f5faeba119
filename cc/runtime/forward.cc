#include "core/dispatch/sm90_forward_choice.h"
#include "kernels/merge/instances.h"
#include "kernels/prepare/instances.h"
#include "kernels/sm80/forward/instances.h"
#include "kernels/sm80/forward/params.h"
#include "kernels/sm90/forward/instances.h"
#include "kernels/sm90/forward/params.h"
#include "runtime/device.h"
#include "runtime/launches.h"
#include "runtime/tensor_map.h"
#include "runtime/variants.h"

namespace fmha {
namespace {

template <class Instance>
const KernelImage& image_for(const ForwardProblem& problem, const Instance& kernel) {
  const bool is_inference = !problem.needs_residuals() && !problem.options.retry.is_running;
  return is_inference ? kernel.inference_image : kernel.image;
}

template <class Params>
Status encode_tensor_maps(const Sm90ForwardVariant& variant, Params* params) {
  const ForwardProblem& problem = params->problem;
  const Box wg_tile = {params->scheduler.wg_tile_tokens, params->scheduler.pack_heads.value()};
  const Box block = {problem.is_paged() ? problem.pages.box_rows : variant.block_n, 1};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), wg_tile, &params->query));
  if (problem.is_paged() && problem.pages.box_rows == 1) return {};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), block, &params->key));
  if (problem.is_mla) return {};
  return encode_tensor_map(value_array(problem), block, &params->value);
}

Status launch_dense(const ForwardProblem& problem, const sm90_forward::Instance& kernel,
                    const Device& device, cudaStream_t stream) {
  sm90_forward::Params<DenseTileScheduler> params{};
  params.problem = problem;
  params.scheduler = make_dense_scheduler(problem, kernel.variant->wg_tiles, device.num_sms);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(*kernel.variant, &params));

  const int blocks = min(params.scheduler.order.tile_count(), device.num_sms);
  if (params.scheduler.order.tile_count() > blocks) {
    params.tile_counter = problem.scratch;
    FMHA_RETURN_IF_FAILED(check_cuda(cudaMemsetAsync(problem.scratch, 0, sizeof(int), stream),
                                     "clear the tile counter"));
  }
  return launch(image_for(problem, kernel), blocks, &params, stream);
}

// Runs a kernel, and maybe its retry, between the one that plans and the one that finishes.
template <class Instance, class Params>
Status launch_with_plan(const Instance& kernel, Params params, const Device& device,
                        cudaStream_t stream) {
  const prepare::PlanParams plan = {params.problem, params.scheduler};
  const merge::CombineParams combine(plan.problem, plan.scheduler);
  FMHA_RETURN_IF_FAILED(
      launch(prepare::plan_image(plan.problem.sequence_count()), 1, &plan, stream));

  PlanHeader* const header = plan.scheduler.scratch.header;
  const bool may_retry = plan.problem.options.masks_pairs();
  params.problem.pages.saw_bad_page = &header->has_bad_pages;
  for (int attempt = 0; attempt <= may_retry; ++attempt) {
    params.tile_counter = header->tile_counter + attempt;
    params.problem.options.retry = {may_retry ? &header->needs_retry : nullptr, attempt > 0};
    FMHA_RETURN_IF_FAILED(
        launch(image_for(params.problem, kernel), plan.scheduler.num_ctas, &params, stream));
  }
  if (!plan.scheduler.needs_combine(plan.problem)) return {};
  return launch(merge::combine_image(), 2 * device.num_sms, &combine, stream);
}

Status launch_planned(const ForwardProblem& problem, const sm90_forward::Instance& kernel,
                      const Device& device, cudaStream_t stream) {
  const Sm90ForwardVariant& variant = *kernel.variant;
  const int blocks = problem.o_accum ? min(device.num_sms, problem.o_accum_slots) : device.num_sms;
  sm90_forward::Params<PlannedTileScheduler> params{};
  params.problem = problem;
  params.scheduler = PlannedTileScheduler::of(problem, variant.wg_tiles, variant.block_n, blocks);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant, &params));
  return launch_with_plan(kernel, params, device, stream);
}

Status launch_portable(ForwardProblem problem, const Device& device, cudaStream_t stream) {
  problem.is_planned = true;
  problem.pages.box_rows = 1;
  const auto* kernel = first_that_takes(sm80_forward::instances(problem.input_type), problem);
  if (!kernel) return not_built("portable forward", problem);
  const Sm80ForwardVariant& variant = *kernel->variant;
  const int blocks = device.resident_ctas(kernel->image, variant.ctas_per_sm);
  const sm80_forward::Params params = {
      problem, PlannedTileScheduler::of(problem, variant.wg_tiles, variant.block_n, blocks,
                                        variant.wg_tile_rows())};
  return launch_with_plan(*kernel, params, device, stream);
}

}  // namespace

Status launch_forward(const ForwardProblem& problem, cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  if (!device.uses_hopper_kernels || !suits_hopper(problem))
    return launch_portable(problem, device, stream);
  const sm90_forward::Instance* kernel =
      choose_forward(problem, device.num_sms, sm90_forward::instances(problem.input_type),
                     [](const auto& instance) -> const auto& { return *instance.variant; });
  if (!kernel) return not_built("forward", problem);

  return (problem.is_planned ? launch_planned : launch_dense)(problem, *kernel, device, stream);
}

Images forward_images(DataType type, const Device& device) {
  Images images = {prepare::plan_image(1), merge::combine_image()};
  const auto add = [&](const auto& instances) {
    for (const auto& each : instances)
      images.insert(images.end(), {each.image, each.inference_image});
  };
  add(sm80_forward::instances(type));
  if (device.is_hopper()) add(sm90_forward::instances(type));
  return images;
}

KernelNames forward_kernel_names() {
  return {{"sm90_forward", variant_names(sm90_forward::bfloat16_instances())},
          {"portable_forward", variant_names(sm80_forward::bfloat16_instances())}};
}

}  // namespace fmha
