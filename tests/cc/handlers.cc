// CPU handlers for the FFI targets: the real decoding and launches, with the kernels emulated.
#include <cstring>
#include <stdexcept>

#include "ffi/decode.h"
#include "ffi/prepare.h"
#include "kernels/prepare/instances.h"
#include "on_cpu.h"
#include "ptx_emulator/stand_in/stream.h"
#include "runtime/device.h"
#include "runtime/launches.h"

namespace fmha::testing {
namespace {

namespace ffi = xla::ffi;
using emulator::Access;

// Results start as garbage unless they reuse an operand, so a kernel cannot count on zeros.
CUstream_st stream_for(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  CUstream_st stream;
  std::vector<const void*> operand_data;
  for (size_t index = 0; index < operands.size(); ++index) {
    const ffi::AnyBuffer operand = *operands.get<ffi::AnyBuffer>(index);
    stream.memory.allow(operand.untyped_data(), operand.size_bytes(), Access::kRead);
    if (operand.size_bytes() > 0) operand_data.push_back(operand.untyped_data());
  }
  for (size_t index = 0; index < results.size(); ++index) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(index);
    stream.memory.allow(result.untyped_data(), result.size_bytes(), Access::kWrite);
    if (std::count(operand_data.begin(), operand_data.end(), result.untyped_data()) == 0) {
      std::memset(result.untyped_data(), emulator::kGarbage, result.size_bytes());
    }
  }
  return stream;
}

template <class Problem, Status (*kLaunch)(const Problem&, cudaStream_t), ListImages kList>
ffi::Error decode_and_emulate(ffi::RemainingArgs operands, ffi::RemainingRets results,
                              ffi::Dictionary attributes) {
  Call call(operands, results, attributes);
  Problem problem{};
  if (const Status status = decode(call, &problem); !status.ok()) return to_ffi_error(status);
  // XLA has no prepare stage on a CPU.
  if (const Status status = prepare_call<Problem>(kList, operands, results, attributes);
      !status.ok())
    return to_ffi_error(status);
  CUstream_st stream = stream_for(operands, results);
  return to_ffi_error(kLaunch(problem, &stream));
}

template <class Problem, Status (*kLaunch)(const Problem&, cudaStream_t), ListImages kList>
nanobind::capsule handler() {
  XLA_FFI_DEFINE_HANDLER(kHandler, (decode_and_emulate<Problem, kLaunch, kList>),
                         ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
  return nanobind::capsule(reinterpret_cast<void*>(kHandler));
}

}  // namespace

nanobind::dict cpu_handlers() {
  nanobind::dict capsules;
  capsules["jax_fmha_forward_v1"] = handler<ForwardCall, launch_forward, forward_images>();
  capsules["jax_fmha_backward_v1"] = handler<BackwardProblem, launch_backward, backward_images>();
  capsules["jax_fmha_sparse_forward_v1"] =
      handler<SparseCall, launch_sparse_forward, sparse_forward_images>();
  capsules["jax_fmha_sparse_backward_v1"] =
      handler<SparseBackwardProblem, launch_sparse_backward, sparse_backward_images>();
  capsules["jax_fmha_merge_v1"] = handler<MergeProblem, launch_merge, merge_images>();
  capsules["jax_fmha_quantize_v1"] = handler<QuantizeProblem, launch_quantize, quantize_images>();
  capsules["jax_fmha_top_k_v1"] = handler<TopKProblem, launch_top_k, top_k_images>();
  return capsules;
}

void emulate_plan(const ForwardProblem& problem, const PlannedTileScheduler& scheduler,
                  size_t scratch_words) {
  CUstream_st stream;
  stream.memory.allow(problem.key_lengths.values, problem.batch * sizeof(int), Access::kRead);
  stream.memory.allow(problem.scratch, scratch_words * sizeof(int), Access::kWrite);
  const prepare::PlanParams params = {problem, scheduler};
  Status status = load_kernels(forward_images, DataType::kBfloat16);
  if (status.ok())
    status = launch(prepare::plan_image(problem.sequence_count()), 1, &params, &stream);
  if (!status.ok()) throw std::runtime_error(status.message);
}

}  // namespace fmha::testing
