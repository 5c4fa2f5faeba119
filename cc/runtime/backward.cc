#include "core/dispatch/backward_choice.h"
#include "kernels/prepare/instances.h"
#include "kernels/sm80/backward/instances.h"
#include "kernels/sm80/backward/params.h"
#include "kernels/sm90/backward/instances.h"
#include "kernels/sm90/backward/params.h"
#include "runtime/device.h"
#include "runtime/launches.h"
#include "runtime/tensor_map.h"
#include "runtime/variants.h"

namespace fmha {
namespace {

Status encode_tensor_maps(const Sm90BackwardVariant& variant, sm90_backward::Params* params) {
  const ForwardProblem& problem = params->problem.forward;
  const Box block = {variant.block_m, 1}, tile = {variant.block_n(), 1};
  const HeadArray dout = {params->problem.dout, problem.batch,      problem.queries,
                          problem.query_heads,  problem.value_size, {problem.query_heads, 1}};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), block, &params->query));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(dout, block, &params->dout));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), tile, &params->key));
  return encode_tensor_map(value_array(problem), tile, &params->value);
}

Status clear(void* words, int64_t count, cudaStream_t stream) {
  if (!words) return {};
  return check_cuda(cudaMemsetAsync(words, 0, count * sizeof(uint32_t), stream), "clear sums");
}

Status prepare_rows(const BackwardProblem& problem, int block_m, int block_n, const Device& device,
                    cudaStream_t stream) {
  const ForwardProblem& forward = problem.forward;
  if (problem.ranges.exist()) {
    const int elements = min(forward.batch, device.num_sms);
    const dim3 grid(device.num_sms / elements, elements);
    return launch(prepare::row_ranges_image(), grid, &problem, stream);
  }
  if (!problem.block_bounds.exist()) return {};
  FMHA_RETURN_IF_FAILED(
      clear(problem.block_bounds.hulls, problem.block_bounds.counts(forward), stream));
  const prepare::BlockBoundsParams block_bounds(problem, block_m, block_n);
  return launch(prepare::block_bounds_image(), block_bounds.blocks(), &block_bounds, stream);
}

Status preprocess(const prepare::QBlockParams& q_blocks, int block_n, const Device& device,
                  cudaStream_t stream) {
  FMHA_RETURN_IF_FAILED(prepare_rows(q_blocks.problem, q_blocks.q_blocks_per_step * kChunkSide,
                                     block_n, device, stream));
  const ForwardProblem& forward = q_blocks.problem.forward;
  return launch(prepare::preprocess_image(forward.input_type, forward.out_type, forward.value_size),
                q_blocks.blocks(), &q_blocks, stream);
}

// Runs `attend` between the kernels that every backward pass needs.
template <class Attend>
Status launch_with_pre_and_postprocess(const prepare::QBlockParams& q_blocks, int block_n,
                                       const Device& device, cudaStream_t stream, Attend attend) {
  const BackwardProblem& problem = q_blocks.problem;
  FMHA_RETURN_IF_FAILED(clear(problem.dbias.values, problem.dbias.count, stream));
  FMHA_RETURN_IF_FAILED(preprocess(q_blocks, block_n, device, stream));
  FMHA_RETURN_IF_FAILED(attend());
  return launch(prepare::postprocess_image(problem.forward.input_type),
                q_blocks.postprocess_blocks(), &q_blocks, stream);
}

Status launch_on_hopper(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  const auto* kernel =
      first_that_takes(sm90_backward::instances(problem.forward.input_type), problem.forward);
  if (!kernel) return not_built("backward", problem.forward);
  const Sm90BackwardVariant& variant = *kernel->variant;
  const int block_m = variant.block_m, block_n = variant.block_n();
  problem.splits = choose_splits(problem, block_m, block_n, device.num_sms);
  problem.clears_dq_accum = clearing_dq_accum_pays(problem, block_n, device.num_sms);
  sm90_backward::Params params{};
  params.problem = problem;
  params.scheduler = BackwardTileScheduler::of(problem, block_m, block_n, device.num_sms);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant, &params));

  const int blocks = min(params.scheduler.order.tile_count(), device.num_sms);
  const prepare::QBlockParams q_blocks(problem, block_m, false);
  return launch_with_pre_and_postprocess(q_blocks, block_n, device, stream, [&] {
    return launch(kernel->image, blocks, &params, stream);
  });
}

int resident_ctas_of(const sm80_backward::Instance& kernel, const Device& device) {
  return device.resident_ctas(kernel.image, kernel.variant->ctas_per_sm);
}

Splits portable_splits(const sm80_backward::Instance& kernel, const BackwardProblem& problem,
                       const Device& device) {
  using Variant = Sm80BackwardVariant;
  return choose_splits(problem, Variant::kBlockM, Variant::kBlockN,
                       resident_ctas_of(kernel, device));
}

Status launch_tiles(const sm80_backward::Instance& kernel, const BackwardProblem& problem,
                    const Device& device, cudaStream_t stream) {
  using Variant = Sm80BackwardVariant;
  const int num_ctas = resident_ctas_of(kernel, device);
  const sm80_backward::Params params = {
      problem, BackwardTileScheduler::of(problem, Variant::kBlockM, Variant::kBlockN, num_ctas)};
  return launch(kernel.image, min(params.scheduler.order.tile_count(), num_ctas), &params, stream);
}

Status launch_portable(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  using Variant = Sm80BackwardVariant;
  const auto& instances = sm80_backward::instances(problem.forward.input_type);
  const auto* first = first_that_takes(instances, problem.forward);
  const auto* last = first && first->variant->role == Role::kDv ? first + 1 : first;
  const bool is_whole = first && last < instances.data() + instances.size() &&
                        last->variant->role == (first == last ? Role::kBoth : Role::kDk) &&
                        last->variant->scores == first->variant->scores;
  if (!is_whole) return not_built("portable backward", problem.forward);

  problem.splits = portable_splits(*last, problem, device);
  problem.clears_dq_accum = true;
  const prepare::QBlockParams q_blocks(problem, Variant::kBlockM, true);
  return launch_with_pre_and_postprocess(q_blocks, Variant::kBlockN, device, stream, [&] {
    if (first != last) {
      BackwardProblem for_values = problem;
      for_values.dbias.values = nullptr;  // Or it would take the other kernel's turns.
      FMHA_RETURN_IF_FAILED(launch_tiles(*first, for_values, device, stream));
      FMHA_RETURN_IF_FAILED(clear(problem.scratch.tile_counter, 1, stream));
    }
    return launch_tiles(*last, problem, device, stream);
  });
}

// A pass of its own, since the others have no registers for weights that are not rounded.
Status launch_for_slopes(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  using Variant = Sm80BackwardVariant;
  const ForwardProblem& forward = problem.forward;
  const auto* kernel =
      first_that_takes(sm80_backward::instances(forward.input_type), forward, true);
  if (!kernel) return not_built("portable backward", forward);
  problem.dbias.values = nullptr;  // It has no turns to take at those.
  problem.splits = portable_splits(*kernel, problem, device);

  const int64_t rows = int64_t{forward.batch} * forward.queries * forward.query_heads;
  FMHA_RETURN_IF_FAILED(
      clear(problem.slope_terms, rows * sizeof(SlopeTerms) / sizeof(float), stream));
  const prepare::QBlockParams q_blocks(problem, Variant::kBlockM, true);
  FMHA_RETURN_IF_FAILED(preprocess(q_blocks, Variant::kBlockN, device, stream));
  return launch_tiles(*kernel, problem, device, stream);
}

}  // namespace

Status launch_backward(const BackwardProblem& problem, cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  if (problem.slope_terms) FMHA_RETURN_IF_FAILED(launch_for_slopes(problem, device, stream));
  return (device.uses_hopper_kernels ? launch_on_hopper : launch_portable)(problem, device, stream);
}

Images backward_images(DataType type, const Device& device) {
  Images images = {prepare::row_ranges_image(),
                   prepare::block_bounds_image(),
                   prepare::preprocess_image(type, type, 1),
                   prepare::preprocess_image(type, type, kMaxHeadSize),
                   prepare::preprocess_image(type, DataType::kFloat32, 1),
                   prepare::postprocess_image(type)};
  const auto add = [&](const auto& instances) {
    for (const auto& each : instances) images.push_back(each.image);
  };
  add(sm80_backward::instances(type));
  if (device.is_hopper()) add(sm90_backward::instances(type));
  return images;
}

KernelNames backward_kernel_names() {
  return {{"sm90_backward", variant_names(sm90_backward::bfloat16_instances())},
          {"portable_backward", variant_names(sm80_backward::bfloat16_instances())}};
}

}  // namespace fmha
