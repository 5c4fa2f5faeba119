// Decodes the forward and backward FFI calls of top-k attention.
#include "ffi/attention_axes.h"
#include "ffi/decode.h"
#include "ffi/scratch.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

constexpr uint32_t bits_of(std::initializer_list<Optional> operands) {
  uint32_t bits = 0;
  for (const Optional operand : operands) bits |= 1u << int(operand);
  return bits;
}

constexpr uint32_t kOfDenseCalls =
    bits_of({Optional::kKeyLengths, Optional::kFirstQueryPositions, Optional::kScales,
             Optional::kSinks, Optional::kLseLow, Optional::kOutLow});
constexpr uint32_t kInAllPagedCalls =
    bits_of({Optional::kPages, Optional::kStrictMetadata, Optional::kServing});
constexpr uint32_t kOfPagedCalls =
    bits_of({Optional::kScales, Optional::kQueryOffsets, Optional::kSinks, Optional::kKeyScales,
             Optional::kValueScales});

void decode_lists(Call& call, const Axes& axes, SparseProblem* problem) {
  const ForwardProblem& attention = problem->attention;
  const Buffer buffer = call.next_operand("key_indices");
  const int64_t count = buffer.size(-1), heads = buffer.size(-4);
  Shape shape = axes.split;
  if (heads == 1) shape.back() = 1;
  call.require_layout(buffer, ffi::S32, joined(shape, {axes.shared, axes.queries, count}));
  const int size = min<int64_t>(call.attribute<int64_t>("block_size"), attention.keys);
  call.require(size > 0 && count > 0 && count <= kMaxTokens / size, "a list must hold from 1 to ",
               kMaxTokens, " keys");
  if (!call.ok()) return;
  problem->lists = {static_cast<const int*>(buffer.data), int(heads), int(count), FastDivmod(size),
                    ceil_div(attention.keys, size)};
}

Axes decode_sparse_inputs(Call& call, SparseProblem* problem) {
  ForwardProblem& attention = problem->attention;
  const uint32_t bits = call.attribute<uint32_t>("optional_operands");
  const int packing = call.attribute<int32_t>("packing");
  call.require(((bits & ~kOfDenseCalls) == 0 || (bits & ~kOfPagedCalls) == kInAllPagedCalls) &&
                   (packing == kApart || packing == kLatent),
               "the call has options that lists of keys do not go with");
  const Axes axes = decode_inputs(call, &attention);
  if (!call.ok()) return axes;
  const auto is_usual = [](const BlockScales& scales) {
    return scales.is_by_row || !scales.has_blocks();
  };
  call.require(bytes_of(attention.query_type) == 2 && attention.max_decode_queries == 0 &&
                   is_usual(attention.key_scales) && is_usual(attention.value_scales) &&
                   (attention.is_paged() || !is_8_bit(attention.key_type)),
               "lists of keys need 16-bit queries, and 8-bit keys need pages");
  decode_lists(call, axes, problem);
  problem->soft_cap = call.attribute<float>("lists_soft_cap");
  if (call.attribute<bool>("has_slopes")) {
    const Buffer slopes = call.next_operand("slopes");
    call.require_layout(slopes, ffi::F32, joined(axes.split, {axes.shared, axes.group_heads}));
    call.require(attention.is_paged(), "slopes need pages");
    problem->slopes = static_cast<const float*>(slopes.data);
  }
  return axes;
}

// Only a call that has room for them gets the kernels that need them.
void decode_resolved_lists(Call& call, const Axes& axes, SparseProblem* problem) {
  const Buffer buffer = call.next_result("resolved_lists");
  const int64_t words = call.require_scratch(buffer, ffi::S32, axes.split, 0);
  if (call.ok() && words >= axes.shared * axes.queries *
                                scratch::resolved_list_words(problem->lists.positions()))
    problem->resolved = static_cast<int*>(buffer.data);
}

// Lists are split as far as the scratch has room.
void decode_partials(Call& call, const Axes& axes, SparseProblem* problem) {
  const ForwardProblem& attention = problem->attention;
  const Buffer buffer = call.next_result("partials");
  const int64_t words = call.require_scratch(buffer, ffi::F32, axes.split, 0);
  const int64_t each = scratch::list_partial_words(axes.shared * axes.queries * axes.group_heads,
                                                   attention.value_size);
  const int64_t room = min(words / each, kMaxSplitKvRows / problem->rows());
  const bool may_split = !attention.reproducible && !attention.needs_residuals();
  problem->partials = static_cast<float*>(buffer.data);
  problem->max_splits = may_split ? clamp<int64_t>(room, 1, SparseProblem::kMaxSplits) : 1;
}

void decode_pairs(Call& call, const Axes& axes, SparseBackwardProblem* problem) {
  const ForwardProblem& attention = problem->forward.attention;
  const int64_t count = axes.queries * problem->forward.lists.count;
  call.require(!attention.is_mla && count <= kMaxTokens &&
                   max(attention.head_size, attention.value_size) <= PairsByBlock::kMaxHeadSize,
               "the call is too large for pairs by block, or has latents");
  const auto take = [&](std::string_view name) {
    const Buffer buffer = call.next_operand(name);
    call.require_layout(buffer, ffi::S32, joined(axes.split, {axes.shared, count}));
    return static_cast<const int*>(buffer.data);
  };
  problem->pairs = {take("pair_blocks"), take("pair_tokens"), int(count)};
}

void decode_gradients(Call& call, const Axes& axes, SparseBackwardProblem* problem) {
  const ForwardProblem& attention = problem->forward.attention;
  const Buffer dq = call.next_result("dq"), dk = call.next_result("dk");
  const Shape key_rows = joined(axes.split, {axes.shared, attention.keys});
  call.require(element_count(key_rows) <= kMaxRows, "dk has over ", kMaxRows, " rows");
  problem->dq_type =
      decode_wide_or_narrow(call, dq, joined(axes.of_rows(), {attention.head_size}), attention);
  problem->dkv_type =
      decode_wide_or_narrow(call, dk, joined(key_rows, {attention.head_size}), attention);
  problem->dq = dq.data, problem->dk = dk.data;
  if (attention.is_mla) return;
  const Buffer dv = call.next_result("dv");
  call.require_layout(dv, dk.type, joined(key_rows, {attention.value_size}));
  call.require_alignment(dv);
  problem->dv = dv.data;
}

void decode_dkv_accum(Call& call, const Axes& axes, SparseBackwardProblem* problem) {
  const ForwardProblem& attention = problem->forward.attention;
  const Buffer statistics = call.next_result("statistics"), buffer = call.next_result("dkv_accum");
  call.require_scratch(statistics, ffi::F32, axes.split,
                       axes.shared * axes.queries * axes.group_heads * sizeof(RowStatistics) / 4);
  problem->statistics = static_cast<RowStatistics*>(statistics.data);
  DkvAccum& accum = problem->accum;
  accum.key_columns = DkvAccum::padded(attention.head_size);
  accum.columns =
      accum.key_columns + (attention.is_mla ? 0 : DkvAccum::padded(attention.value_size));
  accum.row_words = scratch::dkv_accum_row_words(accum.columns, attention.reproducible);
  call.require_scratch(buffer, ffi::F32, axes.split,
                       axes.shared * attention.keys * accum.row_words);
  accum.words = buffer.data;
  if (call.ok() && attention.reproducible)
    accum.largest = static_cast<uint32_t*>(buffer.data) + 2 * accum.columns * problem->key_rows();
}

}  // namespace

Status decode(Call& call, SparseCall* whole) {
  SparseProblem* const problem = &whole->problem;
  ForwardProblem& attention = problem->attention;
  const Axes axes = decode_sparse_inputs(call, problem);
  const Buffer out = call.next_result("out");
  decode_state(call, axes, out, call.next_result("lse"), &attention);
  call.require(!is_8_bit(attention.out_type), "out must have 16 bits or more");
  decode_low_parts(call, axes, &Call::next_result, &attention);
  if (!call.ok()) return call.finish();
  attention.sums_rounded_probs =
      attention.out_low || (attention.out_type == DataType::kFloat32 && !attention.is_paged());
  decode_resolved_lists(call, axes, problem);
  decode_partials(call, axes, problem);
  if (call.ok() && attention.is_paged()) decode_serving_step(call, axes, &attention, &whole->step);
  return call.finish();
}

Status decode(Call& call, SparseBackwardProblem* problem) {
  ForwardProblem& attention = problem->forward.attention;
  call.require(
      !has(call, Optional::kPages) && has(call, Optional::kLseLow) && has(call, Optional::kOutLow),
      "the backward pass takes no pages, and needs the low parts");
  const Axes axes = decode_sparse_inputs(call, &problem->forward);
  const Buffer out = call.next_operand("out");
  decode_state(call, axes, out, call.next_operand("lse"), &attention);
  decode_low_parts(call, axes, &Call::next_operand, &attention);
  decode_cotangents(call, axes, attention, &problem->dout, &problem->dlse);
  if (!call.ok()) return call.finish();
  if (call.attribute<bool>("has_pairs")) decode_pairs(call, axes, problem);
  decode_gradients(call, axes, problem);
  decode_dkv_accum(call, axes, problem);
  decode_resolved_lists(call, axes, &problem->forward);
  return call.finish();
}

}  // namespace fmha
