// Decodes the types of Q, K and V, and their FP8 or INT8 scales.
#include "ffi/attention_axes.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

DataType type_of(Call& call, const Buffer& buffer) {
  if (buffer.type == ffi::F8E4M3FN) return DataType::kE4m3;
  if (buffer.type == ffi::S8) return DataType::kInt8;
  call.require(buffer.type == ffi::F16 || buffer.type == ffi::BF16 || buffer.type == ffi::F32,
               buffer.name, " must be float32, float16, bfloat16, float8_e4m3fn or int8");
  return call.floating_type_of(buffer);
}

// `inner` are the axes after the blocks.
BlockScales decode_block_scales(Call& call, const Axes& axes, Optional operand,
                                const std::string& name, const Shape& inner) {
  if (!has(call, operand)) return {};
  const std::string buffer_name = name + "_scales";
  const Buffer buffer = call.next_operand(buffer_name);
  const int64_t blocks = buffer.size(-1 - static_cast<int>(inner.size()));
  const int block_tokens = call.attribute<int32_t>(name + "_scale_tokens");
  call.require_layout(buffer, ffi::F32, joined(joined(axes.split, {axes.shared, blocks}), inner));
  call.require(blocks > 0 && blocks <= kMaxTokens && block_tokens > 0, buffer_name,
               " must have blocks of at least one token");
  if (!call.ok()) return {};
  return {static_cast<const float*>(buffer.data), static_cast<int>(blocks),
          static_cast<int>(axes.split.back() * element_count(inner)), FastDivmod(block_tokens)};
}

}  // namespace

void decode_types(Call& call, const Buffer& query, const Buffer& key, const Buffer& value,
                  ForwardProblem* problem) {
  const DataType of_query = problem->query_type = type_of(call, query);
  const DataType of_key = problem->key_type = type_of(call, key);
  const DataType of_value = problem->value_type = type_of(call, value);
  const bool has_8_bit_cache = bytes_of(of_query) == 2 && of_key == DataType::kE4m3;
  call.require((of_key == of_query || has_8_bit_cache) &&
                   of_value == (is_8_bit(of_key) ? DataType::kE4m3 : of_key),
               "the types of query, key and value do not go together");
  // A float16 output changes this.
  problem->input_type = is_8_bit(of_query)               ? DataType::kBfloat16
                        : of_query == DataType::kFloat32 ? DataType::kFloat16
                                                         : of_query;
}

void decode_scales(Call& call, const Axes& axes, ForwardProblem* problem) {
  problem->query_scales =
      decode_block_scales(call, axes, Optional::kQueryScales, "query", {axes.group_heads});
  problem->key_scales = decode_block_scales(call, axes, Optional::kKeyScales, "key", {});
  problem->value_scales = decode_block_scales(call, axes, Optional::kValueScales, "value", {});
  if (has(call, Optional::kOutScales)) {
    const Buffer buffer = call.next_operand("out_scales");
    call.require_layout(buffer, ffi::F32, joined(axes.split, {axes.shared, axes.group_heads}));
    problem->out_scales = static_cast<const float*>(buffer.data);
  }
  const bool has_scales = has(call, Optional::kQueryScales) || has(call, Optional::kKeyScales) ||
                          has(call, Optional::kValueScales) || has(call, Optional::kOutScales);
  call.require(!has_scales || is_8_bit(problem->key_type), "scales need keys of 8 bits");
}

}  // namespace fmha
