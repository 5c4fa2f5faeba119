// Launches the Hopper backward kernels.
#include "core/dispatch/sm90_backward_choice.h"
#include "kernels/sm90/backward/params.h"
#include "runtime/backward_steps.h"
#include "runtime/registry.h"
#include "runtime/sm_margin.h"
#include "runtime/tensor_map.h"

namespace fmha {

Status launch_sm90_backward(BackwardProblem problem, const Kernels& kernels, const Device& device,
                            cudaStream_t stream) {
  const Instance& kernel = kernels.first;
  const auto& variant = static_cast<const Sm90BackwardVariant&>(*kernel.variant);
  const int block_m = variant.block_m, block_n = variant.block_n();
  const int num_sms = plan_sm90_backward(problem, variant, device.num_sms, device.sm_margin > 0);
  sm90_backward::Params params{};
  params.problem = problem;
  params.follows_placeholder = needs_placeholder(device);
  params.scheduler = BackwardTileScheduler::of(problem, block_m, block_n, num_sms);
  FMHA_RETURN_IF_FAILED(encode_backward_maps(block_m, block_n, &params));

  const bool overlaps = !variant.always_has(kRowTable);
  const int num_ctas = min(params.scheduler.tile_count, num_sms);
  const prepare::QBlockParams q_blocks(problem, block_m, false);
  if (problem.splits.are_summed) {
    const DkvPartials partials = {problem};
    FMHA_RETURN_IF_FAILED(clear(partials.semaphores(), partials.semaphore_count(), stream));
  }
  FMHA_RETURN_IF_FAILED(preprocess(q_blocks, block_n, device, stream));
  if (variant.always_has(kBlockLists)) {
    const prepare::BlockListParams lists = {problem.forward, problem.block_bounds, block_m};
    FMHA_RETURN_IF_FAILED(launch(prepare::block_lists_image(), lists.blocks(), &lists, stream));
  }
  FMHA_RETURN_IF_FAILED(launch_persistent(kernel.image, num_ctas, params, problem.forward.options,
                                          device, stream, overlaps));
  return postprocess(q_blocks, stream, overlaps && device.sm_margin == 0);
}

}  // namespace fmha
