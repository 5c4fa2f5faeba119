// Decodes the FFI call of the indexer.
#include "core/limits.h"
#include "ffi/decode.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

// The bits of `optional_operands`, in the order of the operands.
enum Optional { kQueryScales, kKeyScales, kLengths, kPositions, kPageTable, kOffsets, kCount };

DataType narrow_type_of(Call& call, const Buffer& buffer) {
  if (buffer.type == ffi::F8E4M3FN) return DataType::kE4m3;
  if (buffer.type == ffi::F8E5M2) return DataType::kE5m2;
  if (buffer.type == ffi::S8) return DataType::kInt8;
  call.require(buffer.type == ffi::F16 || buffer.type == ffi::BF16, buffer.name,
               " must be float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8");
  return buffer.type == ffi::F16 ? DataType::kFloat16 : DataType::kBfloat16;
}

}  // namespace

Status decode(Call& call, TopKProblem* problem) {
  const uint32_t optional = call.attribute<uint32_t>("optional_operands");
  const auto has = [&](Optional bit) { return (optional >> bit & 1) != 0; };
  const auto operand_if = [&](Optional bit, std::string_view name) {
    return has(bit) ? call.next_operand(name) : Buffer{};
  };
  call.require(optional >> kCount == 0,
               "the call has unknown options; it may come from a newer jax_fmha");
  call.require(has(kPageTable) ? has(kLengths) && !has(kPositions) : !has(kOffsets),
               "a page table needs lengths and takes no positions, and offsets need a page table");
  const Buffer query = call.next_operand("query"), key = call.next_operand("key");
  const Buffer weights = call.next_operand("weights");
  const Buffer query_scales = operand_if(kQueryScales, "query_scales");
  const Buffer key_scales = operand_if(kKeyScales, "key_scales");
  const Buffer lengths = operand_if(kLengths, "lengths");
  const Buffer positions = operand_if(kPositions, "positions");
  const Buffer table = operand_if(kPageTable, "page_table");
  const Buffer offsets = operand_if(kOffsets, "query_offsets");
  const Buffer out = call.next_result("out"), scratch = call.next_result("scratch");

  const Shape split = query.leading_axes(4);
  const int64_t shared = query.size(-4), tokens = query.size(-3), heads = query.size(-2);
  const int64_t size = query.size(-1), k = out.size(-1);
  const int64_t sequences = has(kOffsets) ? table.size(-2) : 1;
  const Shape elements = joined(split, {shared}), rows = joined(elements, {tokens});
  const Shape pool = has(kPageTable) ? Shape{key.size(-3), key.size(-2)} : Shape{key.size(-2)};
  const auto require_count = [&](const char* name, int64_t count, int64_t most) {
    call.require(0 < count && count <= most, "the call must have from 1 to ", most, " ", name,
                 ", but has ", count);
  };
  require_count("query rows", element_count(rows), kMaxRows);
  require_count("queries in a batch element", tokens, kMaxTokens);
  require_count("heads", heads, kMaxHeads);
  require_count("sequences", element_count(elements) * sequences, kMaxRows);
  require_count("keys in a pool", element_count(pool), kMaxRows);
  require_count("results for each query", k, kMaxTokens);
  call.require(0 < size && size <= TopKProblem::kMaxSize && size % 8 == 0,
               "query must have a head size that is a multiple of 8, up to ",
               TopKProblem::kMaxSize);
  if (!call.ok()) return call.finish();
  const int64_t keys = pool.back() * (has(kPageTable) ? table.size(-1) : 1);
  require_count("keys in a sequence", keys, kMaxTokens);

  problem->query_type = narrow_type_of(call, query), problem->key_type = narrow_type_of(call, key);
  call.require(
      query.type == key.type || is_8_bit(problem->query_type) || is_8_bit(problem->key_type),
      "query and key must not have two different 16-bit types");
  call.require_layout(key, key.type, joined(joined(split, pool), {size}));
  call.require_alignment(query), call.require_alignment(key);
  const auto checked = [&](const Buffer& buffer, ffi::DataType type, const Shape& shape) {
    if (!buffer.name.empty()) call.require_layout(buffer, type, shape);
    return buffer.data;
  };
  const auto floats = [&](const Buffer& buffer, const Shape& shape) {
    return static_cast<const float*>(checked(buffer, ffi::F32, shape));
  };
  const auto integers = [&](const Buffer& buffer, const Shape& inner) {
    return static_cast<int*>(checked(buffer, ffi::S32, joined(elements, inner)));
  };
  problem->query = query.data, problem->key = key.data;
  problem->weights = floats(weights, joined(rows, {heads}));
  problem->query_scales = floats(query_scales, joined(rows, {heads}));
  problem->key_scales = floats(key_scales, joined(split, pool));
  problem->lengths = integers(lengths, {sequences});
  problem->positions = integers(positions, {});
  problem->pages.table = integers(table, {sequences, table.size(-1)});
  problem->offsets = {integers(offsets, {sequences + 1}), int(sequences), int(tokens), true};
  problem->out = integers(out, {tokens, k});
  problem->is_causal = call.attribute<bool>("is_causal");
  problem->first_query_position = call.attribute<int32_t>("first_query_position");
  if (!call.ok()) return call.finish();

  problem->rows = element_count(rows), problem->heads = heads, problem->size = size;
  problem->k = k, problem->keys = keys, problem->pool_rows = element_count(pool);
  problem->sequences = sequences, problem->pool_sequences = FastDivmod(shared * sequences);
  problem->tokens = FastDivmod(tokens), problem->shared = FastDivmod(shared);
  if (has(kPageTable)) {
    Pages& pages = problem->pages;
    pages.table_width = table.size(-1), pages.count = pool[0], pages.size = FastDivmod(pool[1]);
    pages.lay_out(PageLayout::kNHD, 1);
  }
  problem->scratch = static_cast<uint32_t*>(scratch.data);
  problem->scratch_words =
      element_count(split) * call.require_scratch(scratch, ffi::U32, split, problem->row_words());
  return call.finish();
}

}  // namespace fmha
