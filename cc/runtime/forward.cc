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

template <class Parameters>
Status encode_tensor_maps(const ForwardVariant& variant, Parameters* parameters) {
  const ForwardProblem& problem = parameters->problem;
  const Box slab = {parameters->schedule.slab_tokens, parameters->schedule.pack_heads.value()};
  const Box block = {problem.is_paged() ? problem.pages.box_rows : variant.block_keys, 1};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), slab, &parameters->query));
  if (problem.is_paged() && problem.pages.box_rows == 1) return {};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), block, &parameters->key));
  if (problem.is_latent) return {};
  return encode_tensor_map(value_array(problem), block, &parameters->value);
}

Status launch_dense(const ForwardProblem& problem, const sm90_forward::Instance& kernel,
                    const Device& device, cudaStream_t stream) {
  sm90_forward::Parameters<ForwardSchedule> parameters{};
  parameters.problem = problem;
  parameters.schedule = schedule_forward(problem, kernel.variant->slabs, device.multiprocessors);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(*kernel.variant, &parameters));

  const int blocks = smaller(parameters.schedule.order.tile_count(), device.multiprocessors);
  if (parameters.schedule.order.tile_count() > blocks) {
    parameters.tiles_taken = problem.scratch;
    FMHA_RETURN_IF_FAILED(check_cuda(cudaMemsetAsync(problem.scratch, 0, sizeof(int), stream),
                                     "clear the tile counter"));
  }
  return launch(image_for(problem, kernel), blocks, &parameters, stream);
}

// Runs a kernel, and maybe its retry, between the one that plans and the one that finishes.
template <class Instance, class Parameters>
Status launch_with_plan(const Instance& kernel, Parameters parameters, const Device& device,
                        cudaStream_t stream) {
  const prepare::PlanParameters plan = {parameters.problem, parameters.schedule};
  const merge::FinishParameters finish(plan.problem, plan.schedule);
  FMHA_RETURN_IF_FAILED(
      launch(prepare::plan_image(plan.problem.sequence_count()), 1, &plan, stream));

  PlanHeader* const header = plan.schedule.scratch.header;
  const bool may_retry = plan.problem.options.masks_pairs();
  parameters.problem.pages.saw_bad_page = &header->has_bad_pages;
  for (int attempt = 0; attempt <= may_retry; ++attempt) {
    parameters.tiles_taken = header->tiles_taken + attempt;
    parameters.problem.options.retry = {may_retry ? &header->needs_retry : nullptr, attempt > 0};
    FMHA_RETURN_IF_FAILED(launch(image_for(parameters.problem, kernel),
                                 plan.schedule.multiprocessors, &parameters, stream));
  }
  if (!plan.schedule.needs_finishing(plan.problem)) return {};
  return launch(merge::finish_image(), 2 * device.multiprocessors, &finish, stream);
}

Status launch_planned(const ForwardProblem& problem, const sm90_forward::Instance& kernel,
                      const Device& device, cudaStream_t stream) {
  const ForwardVariant& variant = *kernel.variant;
  const int blocks = problem.totals ? smaller(device.multiprocessors, problem.total_slots)
                                    : device.multiprocessors;
  sm90_forward::Parameters<PlannedSchedule> parameters{};
  parameters.problem = problem;
  parameters.schedule = PlannedSchedule::of(problem, variant.slabs, variant.block_keys, blocks);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant, &parameters));
  return launch_with_plan(kernel, parameters, device, stream);
}

Status launch_portable(ForwardProblem problem, const Device& device, cudaStream_t stream) {
  problem.is_planned = true;
  problem.pages.box_rows = 1;
  const auto* kernel = first_that_takes(portable_forward::instances(problem.input_type), problem);
  if (!kernel) return not_built("portable forward", problem);
  const PortableForwardVariant& variant = *kernel->variant;
  const int blocks = device.residents(kernel->image, variant.residents);
  const portable_forward::Parameters parameters = {
      problem,
      PlannedSchedule::of(problem, variant.slabs, variant.block_keys, blocks, variant.slab_rows())};
  return launch_with_plan(*kernel, parameters, device, stream);
}

}  // namespace

Status launch_forward(const ForwardProblem& problem, cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  if (!device.uses_hopper_kernels || !suits_hopper(problem))
    return launch_portable(problem, device, stream);
  const sm90_forward::Instance* kernel =
      choose_forward(problem, device.multiprocessors, sm90_forward::instances(problem.input_type),
                     [](const auto& instance) -> const auto& { return *instance.variant; });
  if (!kernel) return not_built("forward", problem);

  return (problem.is_planned ? launch_planned : launch_dense)(problem, *kernel, device, stream);
}

Images forward_images(DataType type, const Device& device) {
  Images images = {prepare::plan_image(1), merge::finish_image()};
  const auto add = [&](const auto& instances) {
    for (const auto& each : instances)
      images.insert(images.end(), {each.image, each.inference_image});
  };
  add(portable_forward::instances(type));
  if (device.is_hopper()) add(sm90_forward::instances(type));
  return images;
}

KernelNames forward_kernel_names() {
  return {{"sm90_forward", variant_names(sm90_forward::bfloat16_instances())},
          {"portable_forward", variant_names(portable_forward::bfloat16_instances())}};
}

}  // namespace fmha
