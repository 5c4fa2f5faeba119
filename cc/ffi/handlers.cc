// The XLA FFI handlers: each decodes its call and launches the kernels.
#include "ffi/handlers.h"

#include "ffi/decode.h"
#include "ffi/prepare.h"
#include "runtime/launches.h"
#include "runtime/staging.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

template <class Problem, Status (*kLaunch)(const Problem&, cudaStream_t)>
ffi::Error decode_and_launch(cudaStream_t stream, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call(operands, results, attributes);
  Staging staging(stream);
  Problem problem{};
  const int in_place = std::is_same_v<Problem, MergeProblem>
                           ? results.size()
                           : call.attribute_or<int32_t>("updated_pools", 0);
  Status status = staging.begin(&call.operand_regions, &call.result_regions, in_place);
  if (status.ok()) status = decode(call, &problem);
  if (status.ok()) status = kLaunch(problem, stream);
  return to_ffi_error(status.ok() ? staging.end() : status);
}

template <class Problem, ListImages kList>
ffi::Error load(ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary attributes) {
  return to_ffi_error(prepare_call<Problem>(kList, operands, results, attributes));
}

template <class Problem, Status (*kLaunch)(const Problem&, cudaStream_t), ListImages kList>
Target target(std::string_view name) {
  XLA_FFI_DEFINE_HANDLER(
      kPrepare, (load<Problem, kList>),
      ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>().RemainingArgs().RemainingRets().Attrs());
  XLA_FFI_DEFINE_HANDLER(kExecute, (decode_and_launch<Problem, kLaunch>),
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {name, reinterpret_cast<void*>(kPrepare), reinterpret_cast<void*>(kExecute)};
}

}  // namespace

std::vector<Target> cuda_targets() {
  return {target<ForwardCall, launch_forward, forward_images>("jax_fmha_forward_v1"),
          target<BackwardProblem, launch_backward, backward_images>("jax_fmha_backward_v1"),
          target<SparseCall, launch_sparse_forward, sparse_forward_images>(
              "jax_fmha_sparse_forward_v1"),
          target<SparseBackwardProblem, launch_sparse_backward, sparse_backward_images>(
              "jax_fmha_sparse_backward_v1"),
          target<MergeProblem, launch_merge, merge_images>("jax_fmha_merge_v1"),
          target<QuantizeProblem, launch_quantize, quantize_images>("jax_fmha_quantize_v1"),
          target<TopKProblem, launch_top_k, top_k_images>("jax_fmha_top_k_v1")};
}

}  // namespace fmha
