// Decodes the types of Q, K and V, and their FP8 or INT8 scales.
#include "ffi/attention_axes.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

DataType type_of(Call& call, const Buffer& buffer) {
  if (buffer.type == ffi::F8E4M3FN) return DataType::kE4m3;
  if (buffer.type == ffi::F8E5M2) return DataType::kE5m2;
  if (buffer.type == ffi::S8) return DataType::kInt8;
  call.require(buffer.type == ffi::F16 || buffer.type == ffi::BF16 || buffer.type == ffi::F32,
               buffer.name,
               " must be float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8");
  return call.floating_type_of(buffer);
}

// `inner` are the axes after the blocks. Blocks of no tokens stand for a scale for each row of
// `pool`.
BlockScales decode_block_scales(Call& call, const Axes& axes, Optional operand,
                                const std::string& name, const Shape& inner,
                                const Buffer* pool = nullptr) {
  if (!has(call, operand)) return {};
  const std::string buffer_name = name + "_scales";
  const Buffer buffer = call.next_operand(buffer_name);
  const int64_t blocks = buffer.size(-1 - static_cast<int>(inner.size()));
  const int block_tokens = call.attribute<int32_t>(name + "_scale_tokens");
  if (block_tokens == 0 && pool && has(call, Optional::kServing)) {
    call.require_layout(buffer, ffi::F32, pool->leading_axes(1));
    return {static_cast<const float*>(buffer.data), kMaxTokens, 0, FastDivmod(1), true};
  }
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
  const bool has_8_bit_cache = bytes_of(of_query) == 2 && is_8_bit(of_key) && is_8_bit(of_value);
  const bool are_alike = of_key == of_query && of_key != DataType::kE5m2 &&
                         of_value == (is_8_bit(of_key) ? DataType::kE4m3 : of_key);
  call.require(has_8_bit_cache || are_alike,
               "the types of query, key and value do not go together");
  // A float16 output changes this.
  problem->input_type = is_8_bit(of_query)               ? DataType::kBfloat16
                        : of_query == DataType::kFloat32 ? DataType::kFloat16
                                                         : of_query;
}

void decode_scales(Call& call, const Axes& axes, ForwardProblem* problem) {
  problem->query_scales =
      decode_block_scales(call, axes, Optional::kQueryScales, "query", {axes.group_heads});
  problem->key_scales =
      decode_block_scales(call, axes, Optional::kKeyScales, "key", {}, &axes.key_pool);
  problem->value_scales =
      decode_block_scales(call, axes, Optional::kValueScales, "value", {}, &axes.value_pool);
  const bool has_one_pool = problem->is_mla || axes.value_rows > 0;
  if (has_one_pool && problem->key_scales.is_by_row) {
    problem->value_scales = problem->key_scales;
    problem->value_scales.values += axes.value_rows;
  }
  call.require(!has_one_pool || problem->key_scales.is_by_row == problem->value_scales.is_by_row,
               "one pool has its scales by row in key_scales");
  // They are gathered with the rows.
  if (problem->key_scales.is_by_row || problem->value_scales.is_by_row) problem->pages.box_rows = 1;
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
