// Launches the Hopper forward kernels.
#include "core/dispatch/sm90_forward_variants.h"
#include "kernels/sm90/forward/params.h"
#include "runtime/forward_steps.h"
#include "runtime/registry.h"
#include "runtime/tensor_map.h"

namespace fmha {
namespace {

const Sm90ForwardVariant& variant_of(const Instance& kernel) {
  return static_cast<const Sm90ForwardVariant&>(*kernel.variant);
}

template <class Params>
Status encode_tensor_maps(const Sm90ForwardVariant& variant, Params* params) {
  const ForwardProblem& problem = params->problem;
  const Box wg_tile = {params->scheduler.wg_tile_tokens, params->scheduler.pack_heads.value()};
  const Box block = {problem.is_paged() ? problem.pages.box_rows : variant.block_n, 1};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), wg_tile, &params->query));
  if (problem.is_paged() && problem.pages.box_rows == 1) return {};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), block, &params->key));
  return encode_tensor_map(problem.is_mla ? key_array(problem) : value_array(problem), block,
                           &params->value);
}

using PlannedParams = sm90_forward::Params<PlannedTileScheduler>;

Status launch_with_tangents(const Instance& kernel, const PlannedParams& primals,
                            const Device& device, cudaStream_t stream) {
  PlannedParams tangents = primals;
  ForwardProblem& problem = tangents.problem;
  problem.query = problem.tangents.query, problem.key = problem.tangents.key;
  problem.value = problem.tangents.value;
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant_of(kernel), &tangents));
  const sm90_forward::TangentParams<PlannedTileScheduler> params = {
      primals, {tangents.query, tangents.key, tangents.value}};
  return launch_with_plan(kernel, params, device, stream, true);
}

Status launch_dense(const ForwardProblem& problem, const Instance& kernel, const Device& device,
                    cudaStream_t stream) {
  sm90_forward::Params<DenseTileScheduler> params{};
  params.problem = problem;
  params.scheduler = make_dense_scheduler(problem, variant_of(kernel).wg_tiles, device.num_sms);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant_of(kernel), &params));

  const int num_ctas = min(params.scheduler.order.tile_count(), device.num_sms);
  if (params.scheduler.order.tile_count() > num_ctas) {
    params.tile_counter = problem.scratch;
    FMHA_RETURN_IF_FAILED(check_cuda(cudaMemsetAsync(problem.scratch, 0, sizeof(int), stream),
                                     "clear the tile counter"));
  }
  return launch_persistent(image_for(problem, kernel), num_ctas, params, problem.options, device,
                           stream);
}

Status launch_planned(const ForwardProblem& problem, const Instance& kernel, const Device& device,
                      cudaStream_t stream) {
  const Sm90ForwardVariant& variant = variant_of(kernel);
  const int num_ctas =
      problem.o_accum ? min(device.num_sms, problem.o_accum_slots) : device.num_sms;
  PlannedParams params{};
  params.problem = problem;
  params.follows_placeholder = needs_placeholder(device);
  params.scheduler =
      variant.packs_gqa()
          ? PlannedTileScheduler::of(problem, variant.wg_tiles, variant.block_n, num_ctas)
          : PlannedTileScheduler::of(problem,
                                     PackGQA::unpacked(problem.group_heads, variant.wg_tiles),
                                     variant.block_n, num_ctas);
  FMHA_RETURN_IF_FAILED(encode_tensor_maps(variant, &params));
  if (variant.always_has(kBlockLists)) {
    const prepare::BlockListParams lists = {problem};
    FMHA_RETURN_IF_FAILED(launch(prepare::block_lists_image(), lists.blocks(), &lists, stream));
  }
  if (problem.tangents.query) return launch_with_tangents(kernel, params, device, stream);
  return launch_with_plan(kernel, params, device, stream, true);
}

}  // namespace

Status launch_sm90_forward(ForwardProblem problem, const Kernels& kernels, const Device& device,
                           cudaStream_t stream) {
  return (problem.is_planned ? launch_planned : launch_dense)(problem, kernels.first, device,
                                                              stream);
}

}  // namespace fmha
