// Decodes out and lse, their low parts and their cotangents.
#include "ffi/attention_axes.h"

namespace fmha {

namespace ffi = xla::ffi;

DataType decode_wide_or_narrow(Call& call, const Buffer& buffer, const Shape& shape,
                               const ForwardProblem& problem) {
  const DataType type = call.floating_type_of(buffer);
  const bool may_be_narrow = problem.query_type != DataType::kFloat32;
  call.require((may_be_narrow && type == problem.input_type) || type == DataType::kFloat32,
               buffer.name, " must be float32 or have the query's type");
  call.require_layout(buffer, buffer.type, shape);
  call.require_alignment(buffer);
  return type;
}

void decode_state(Call& call, const Axes& axes, const Buffer& out, const Buffer& lse,
                  ForwardProblem* problem) {
  const Shape shape = joined(axes.of_rows(), {problem->value_size});
  if (out.type == ffi::F8E4M3FN && is_8_bit(problem->key_type)) {
    call.require_layout(out, out.type, shape);
    call.require_alignment(out);
    problem->out_type = DataType::kE4m3;
  } else {
    call.require(!problem->out_scales, "out_scales need an e4m3 output");
    problem->out_type = decode_wide_or_narrow(call, out, shape, *problem);
  }
  call.require_layout(lse, ffi::F32, axes.of_rows());
  problem->out = out.data;
  problem->lse = static_cast<float*>(lse.data);
}

void decode_low_parts(Call& call, const Axes& axes, Buffer (Call::*next)(std::string_view),
                      ForwardProblem* problem) {
  if (has(call, Optional::kLseLow)) {
    const Buffer low = (call.*next)("lse_low");
    call.require_layout(low, ffi::F32, axes.of_rows());
    problem->lse_low = static_cast<float*>(low.data);
  }
  if (has(call, Optional::kOutLow)) {
    const Buffer low = (call.*next)("out_low");
    call.require(bytes_of(problem->out_type) == 2 && !is_8_bit(problem->key_type) &&
                     !problem->is_paged() && !problem->is_short,
                 "out_low needs 16-bit inputs and output, and is not for pages or a short call");
    call.require_layout(low, ffi::BF16, joined(axes.of_rows(), {problem->value_size}));
    call.require_alignment(low);
    problem->out_low = low.data;
  }
}

void decode_cotangents(Call& call, const Axes& axes, const ForwardProblem& problem,
                       const void** dout, const float** dlse) {
  const Buffer of_out = call.next_operand("dout");
  const Shape shape = joined(axes.of_rows(), {problem.value_size});
  call.require(decode_wide_or_narrow(call, of_out, shape, problem) == problem.query_type,
               "dout must have the query's type");
  *dout = of_out.data;
  if (!call.attribute<bool>("has_lse_gradient")) return;
  const Buffer of_lse = call.next_operand("dlse");
  call.require_layout(of_lse, ffi::F32, axes.of_rows());
  *dlse = static_cast<const float*>(of_lse.data);
}

}  // namespace fmha
