// Decodes the FFI call that quantizes an array to FP8 or INT8.
#include "core/limits.h"
#include "ffi/decode.h"

namespace fmha {

namespace ffi = xla::ffi;

Status decode(Call& call, QuantizeProblem* problem) {
  using Sharing = QuantizeProblem::Sharing;
  const int inner_rank = call.attribute<int32_t>("inner_rank");
  const int block_tokens = call.attribute<int32_t>("block_tokens");

  // Every shape starts with the outer axes and the heads. In memory, tokens lie between them.
  const Buffer input = call.next_operand("input"), out = call.next_result("out");
  const Shape batch = input.leading_axes(2);
  const int64_t tokens = input.size(-2), size = input.size(-1);
  const int64_t rows = element_count(batch) * tokens;
  call.require(input.type == ffi::F16 || input.type == ffi::BF16,
               "input must be float16 or bfloat16");
  call.require(out.type == ffi::S8 || out.type == ffi::F8E4M3FN,
               "out must be int8 or float8_e4m3fn");
  call.require(is_below(inner_rank, batch.size() + 1), "inner_rank exceeds the batch axes");
  call.require(0 < rows && rows <= kMaxRows && tokens <= kMaxTokens, "input is empty or too large");
  call.require(0 < size && size <= QuantizeProblem::kMaxSize && size % 8 == 0,
               "input must have a head size that is a multiple of 8, up to ",
               QuantizeProblem::kMaxSize);
  call.require(
      block_tokens == 0 || block_tokens == 1 || block_tokens == QuantizeProblem::kTileTokens,
      "block_tokens must be 0, 1 or ", QuantizeProblem::kTileTokens);
  call.require_layout(out, out.type, input.shape);
  call.require_alignment(input), call.require_alignment(out);
  if (!call.ok()) return call.finish();

  const int heads = element_count(Shape(batch.end() - inner_rank, batch.end()));
  problem->input_type = call.floating_type_of(input);
  problem->out_type = out.type == ffi::S8 ? DataType::kInt8 : DataType::kE4m3;
  problem->sharing = block_tokens == 0   ? Sharing::kHead
                     : block_tokens == 1 ? Sharing::kToken
                                         : Sharing::kTile;
  problem->outer = element_count(batch) / heads, problem->tokens = tokens, problem->size = size;
  problem->heads = FastDivmod(heads);
  problem->tiles = FastDivmod(ceil_div(problem->tokens, QuantizeProblem::kTileTokens));
  problem->input = input.data, problem->out = out.data;

  const auto floats = [&](const Buffer& buffer, int64_t last_axis) {
    call.require_layout(buffer, ffi::F32, joined(batch, {last_axis}));
    return static_cast<float*>(buffer.data);
  };
  if (call.attribute<bool>("has_is_live")) {
    const Buffer is_live = call.next_operand("is_live");
    call.require_layout(is_live, ffi::PRED, joined(batch, {tokens}));
    problem->is_live = static_cast<const bool*>(is_live.data);
  }
  if (call.attribute<bool>("has_offsets"))
    problem->offsets = floats(call.next_operand("offsets"), size);
  if (block_tokens == 0) {
    problem->given_scales = floats(call.next_operand("scales"), 1);
  } else {
    problem->scales = floats(call.next_result("scales"), ceil_div(problem->tokens, block_tokens));
  }
  if (call.attribute<bool>("has_directions")) {
    problem->directions = floats(call.next_operand("directions"), size);
    problem->products = floats(call.next_result("products"), tokens);
  }
  return call.finish();
}

}  // namespace fmha
