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

Status encode_tensor_maps(const BackwardVariant& variant, sm90_backward::Parameters* parameters) {
  const ForwardProblem& problem = parameters->problem.forward;
  const Box block = {variant.block_queries, 1}, tile = {variant.tile_keys(), 1};
  const HeadArray out_gradient = {parameters->problem.out_gradient,
                                  problem.batch,
                                  problem.queries,
                                  problem.query_heads,
                                  problem.value_size,
                                  {problem.query_heads, 1}};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), block, &parameters->query));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(out_gradient, block, &parameters->out_gradient));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), tile, &parameters->key));
  return encode_tensor_map(value_array(problem), tile, &parameters->value);
}

Status clear(void* words, int64_t count, cudaStream_t stream) {
  if (!words) return {};
  return check_cuda(cudaMemsetAsync(words, 0, count * sizeof(uint32_t), stream), "clear sums");
}

Status prepare_rows(const BackwardProblem& problem, int block_queries, int tile_keys,
                    const Device& device, cudaStream_t stream) {
  const ForwardProblem& forward = problem.forward;
  if (problem.ranges.exist()) {
    const int elements = smaller(forward.batch, device.multiprocessors);
    const dim3 grid(device.multiprocessors / elements, elements);
    return launch(prepare::row_ranges_image(), grid, &problem, stream);
  }
  if (!problem.sights.exist()) return {};
  FMHA_RETURN_IF_FAILED(clear(problem.sights.hulls, problem.sights.counts(forward), stream));
  const prepare::SightParameters sights(problem, block_queries, tile_keys);
  return launch(prepare::block_sights_image(), sights.blocks(), &sights, stream);
}

Status prepare_bands(const prepare::BandParameters& bands, int tile_keys, const Device& device,
                     cudaStream_t stream) {
  FMHA_RETURN_IF_FAILED(
      prepare_rows(bands.problem, bands.block_bands * kChunkSide, tile_keys, device, stream));
  const ForwardProblem& forward = bands.problem.forward;
  return launch(prepare::statistics_image(forward.input_type, forward.out_type, forward.value_size),
                bands.blocks(), &bands, stream);
}

// Runs `attend` between the kernels that every backward pass needs.
template <class Attend>
Status launch_between_bands(const prepare::BandParameters& bands, int tile_keys,
                            const Device& device, cudaStream_t stream, Attend attend) {
  const BackwardProblem& problem = bands.problem;
  FMHA_RETURN_IF_FAILED(clear(problem.bias_gradient.values, problem.bias_gradient.count, stream));
  FMHA_RETURN_IF_FAILED(prepare_bands(bands, tile_keys, device, stream));
  FMHA_RETURN_IF_FAILED(attend());
  return launch(prepare::gradients_image(problem.forward.input_type), bands.gradient_blocks(),
                &bands, stream);
}

Status launch_on_hopper(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  const auto* kernel =
      first_that_takes(sm90_backward::instances(problem.forward.input_type), problem.forward);
  if (!kernel) return not_built("backward", problem.forward);
  const BackwardVariant& variant = *kernel->variant;
  const int block_queries = variant.block_queries, tile_keys = variant.tile_keys();
  problem.splits = choose_splits(problem, block_queries, tile_keys, device.multiprocessors);
  problem.clears_sums = clearing_sums_pays(problem, tile_keys, device.multiprocessors);
  sm90_backward::Parameters parameters{};
  parameters.problem = problem;
  parameters.schedule =
      BackwardSchedule::of(problem, block_queries, tile_keys, device.multiprocessors);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant, &parameters));

  const int blocks = smaller(parameters.schedule.order.tile_count(), device.multiprocessors);
  const prepare::BandParameters bands(problem, block_queries, false);
  return launch_between_bands(bands, tile_keys, device, stream,
                              [&] { return launch(kernel->image, blocks, &parameters, stream); });
}

int residents_of(const portable_backward::Instance& kernel, const Device& device) {
  return device.residents(kernel.image, kernel.variant->residents);
}

Splits portable_splits(const portable_backward::Instance& kernel, const BackwardProblem& problem,
                       const Device& device) {
  using Variant = PortableBackwardVariant;
  return choose_splits(problem, Variant::kBlockQueries, Variant::kTileKeys,
                       residents_of(kernel, device));
}

Status launch_tiles(const portable_backward::Instance& kernel, const BackwardProblem& problem,
                    const Device& device, cudaStream_t stream) {
  using Variant = PortableBackwardVariant;
  const int residents = residents_of(kernel, device);
  const portable_backward::Parameters parameters = {
      problem,
      BackwardSchedule::of(problem, Variant::kBlockQueries, Variant::kTileKeys, residents)};
  return launch(kernel.image, smaller(parameters.schedule.order.tile_count(), residents),
                &parameters, stream);
}

Status launch_portable(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  using Variant = PortableBackwardVariant;
  const auto& instances = portable_backward::instances(problem.forward.input_type);
  const auto* first = first_that_takes(instances, problem.forward);
  const auto* last = first && first->variant->role == Role::kValues ? first + 1 : first;
  const bool is_whole = first && last < instances.data() + instances.size() &&
                        last->variant->role == (first == last ? Role::kBoth : Role::kKeys) &&
                        last->variant->scores == first->variant->scores;
  if (!is_whole) return not_built("portable backward", problem.forward);

  problem.splits = portable_splits(*last, problem, device);
  problem.clears_sums = true;
  const prepare::BandParameters bands(problem, Variant::kBlockQueries, true);
  return launch_between_bands(bands, Variant::kTileKeys, device, stream, [&] {
    if (first != last) {
      BackwardProblem for_values = problem;
      for_values.bias_gradient.values = nullptr;  // Or it would take the other kernel's turns.
      FMHA_RETURN_IF_FAILED(launch_tiles(*first, for_values, device, stream));
      FMHA_RETURN_IF_FAILED(clear(problem.scratch.tiles_taken, 1, stream));
    }
    return launch_tiles(*last, problem, device, stream);
  });
}

// A pass of its own, since the others have no registers for weights that are not rounded.
Status launch_for_slopes(BackwardProblem problem, const Device& device, cudaStream_t stream) {
  using Variant = PortableBackwardVariant;
  const ForwardProblem& forward = problem.forward;
  const auto* kernel =
      first_that_takes(portable_backward::instances(forward.input_type), forward, true);
  if (!kernel) return not_built("portable backward", forward);
  problem.bias_gradient.values = nullptr;  // It has no turns to take at those.
  problem.splits = portable_splits(*kernel, problem, device);

  const int64_t rows = int64_t{forward.batch} * forward.queries * forward.query_heads;
  FMHA_RETURN_IF_FAILED(
      clear(problem.slope_terms, rows * sizeof(SlopeTerms) / sizeof(float), stream));
  const prepare::BandParameters bands(problem, Variant::kBlockQueries, true);
  FMHA_RETURN_IF_FAILED(prepare_bands(bands, Variant::kTileKeys, device, stream));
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
                   prepare::block_sights_image(),
                   prepare::statistics_image(type, type, 1),
                   prepare::statistics_image(type, type, kMaxHeadSize),
                   prepare::statistics_image(type, DataType::kFloat32, 1),
                   prepare::gradients_image(type)};
  const auto add = [&](const auto& instances) {
    for (const auto& each : instances) images.push_back(each.image);
  };
  add(portable_backward::instances(type));
  if (device.is_hopper()) add(sm90_backward::instances(type));
  return images;
}

KernelNames backward_kernel_names() {
  return {{"sm90_backward", variant_names(sm90_backward::bfloat16_instances())},
          {"portable_backward", variant_names(portable_backward::bfloat16_instances())}};
}

}  // namespace fmha
