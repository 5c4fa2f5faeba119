// Launches the Hopper backward kernels for head sizes over 256.
#include "core/dispatch/backward_choice.h"
#include "kernels/sm90/wide_backward/params.h"
#include "runtime/backward_steps.h"
#include "runtime/registry.h"
#include "runtime/sm_margin.h"
#include "runtime/tensor_map.h"

namespace fmha {
namespace {

using sm90_wide_backward::kBlock;
using sm90_wide_backward::Params;

Status launch_role(Role role, const Params& common, const Instance& kernel, const Device& device,
                   cudaStream_t stream) {
  Params params = common;
  BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  params.role = role;
  if (role != Role::kDk) problem.dbias.values = nullptr, problem.repeats_dlogits = true;
  if (role == Role::kDq) problem.splits = {forward.group_heads, 1};
  params.scheduler = BackwardTileScheduler::of(problem, kBlock, kBlock, device.num_sms);
  int tiles = params.scheduler.tile_count;
  if (role == Role::kDq) {
    const int heads = forward.batch * forward.query_heads,
              ranks = ceil_div(forward.queries, kBlock);
    params.scheduler.make_one_tile_per_column(heads);
    // A GQA group reads the same keys.
    params.q_blocks =
        TileOrder(heads, ranks, forward.group_heads, columns_for_waves(2, ranks, device.num_sms));
    tiles = params.q_blocks.tile_count();
  }
  if (role != Role::kDv) FMHA_RETURN_IF_FAILED(clear(problem.scratch.tile_counter, 1, stream));
  return launch_persistent(kernel.image, min(tiles, device.num_sms), params, forward.options,
                           device, stream);
}

}  // namespace

Status launch_sm90_wide_backward(BackwardProblem problem, const Kernels& kernels,
                                 const Device& device, cudaStream_t stream) {
  // Tiles of one head that run together share Q and dO in L2.
  problem.splits =
      choose_splits(problem, kBlock, kBlock, device.num_sms, {problem.forward.group_heads});
  Params params{};
  params.problem = problem;
  FMHA_RETURN_IF_FAILED(encode_backward_maps(kBlock, kBlock, &params));

  prepare::QBlockParams q_blocks(problem, kBlock, false);
  q_blocks.dq_ctas = 0;  // There is no dq_accum to convert.
  FMHA_RETURN_IF_FAILED(preprocess(q_blocks, kBlock, device, stream));
  for (const Role role : {Role::kDv, Role::kDk, Role::kDq})
    FMHA_RETURN_IF_FAILED(launch_role(role, params, kernels.first, device, stream));
  return problem.splits.parts() > 1 ? postprocess(q_blocks, stream) : Status{};
}

}  // namespace fmha
