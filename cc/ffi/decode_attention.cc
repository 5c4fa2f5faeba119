// Decodes the forward and backward FFI calls: their results, residuals and scratch.
#include "ffi/attention_axes.h"
#include "ffi/decode.h"
#include "ffi/scratch.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

void decode_max_logits(Call& call, const Axes& axes, ForwardProblem* problem) {
  if (!has(call, Optional::kMaxLogits)) return;
  const Buffer buffer = call.next_result("max_logits");
  call.require_layout(buffer, ffi::F32, joined(axes.split, {axes.shared, axes.group_heads}));
  problem->max_logits = MaxLogits::into(static_cast<float*>(buffer.data));
}

void decode_float16_scratch(Call& call, const Axes& axes, bool is_backward,
                            ForwardProblem* problem) {
  if (!call.attribute_or("has_float16_scratch", false)) return;
  call.require(
      problem->query_type == DataType::kFloat32 && !problem->is_paged() && !problem->tangents.query,
      "float16_scratch is for float32 inputs, without pages or tangents");
  const int64_t rows = axes.shared * axes.queries * axes.group_heads;
  const auto of_keys = [&](const BatchSharing& sharing, int size) {
    return sharing.count / axes.split_batch() * problem->keys * size;
  };
  const int64_t elements = rows * (problem->head_size + is_backward * problem->value_size) +
                           of_keys(problem->key_batch, problem->head_size) +
                           of_keys(problem->value_batch, problem->value_size);
  const Buffer buffer = call.next_result("float16_scratch");
  call.require_scratch(
      buffer, ffi::S32, axes.split,
      scratch::float16_words(axes.shared, elements, axes.queries, problem->keys, axes.group_heads,
                             problem->head_size + problem->value_size));
  // Another derivative could take dS out of float16's range.
  if (!is_backward || !call.score_function || !call.ok() || call.score_function->is_shift())
    problem->float16_scratch = buffer.data;
}

int64_t fixed_split_parts(Call& call, const Axes& axes, const ForwardProblem& problem) {
  if (!problem.reproducible || !has(call, Optional::kServing)) return 0;
  const bool has_offsets = problem.query_offsets.values;
  if (!has_offsets && problem.queries <= problem.max_decode_queries) return 0;
  const int64_t parts =
      scratch::fixed_split_parts(axes.shared * problem.sequences.value(),
                                 has_offsets ? problem.max_decode_queries + 1 : problem.queries,
                                 problem.queries, problem.keys, problem.group_heads);
  call.require(parts * element_count(axes.split) * axes.group_heads <= kMaxRows,
               "the fixed KV splits have over ", kMaxRows, " rows");
  return parts;
}

// Each element of the split axes brings its share of the scratch, and they are pooled. With room
// for fewer partials than the attribute says, the plan splits less.
void decode_plan(Call& call, const Axes& axes, ForwardProblem* problem) {
  const int64_t parts = call.attribute<int32_t>("parts");
  problem->is_planned = parts >= 0;
  call.require(problem->is_planned || (problem->is_dense() && !problem->options.rows),
               "offsets, pages and a row table need a plan");
  call.require(parts * element_count(axes.split) * axes.group_heads <= kMaxSplitKvRows,
               "parts is too large");
  const auto words_for = [&](int64_t count) {
    return scratch::forward_words(axes.shared * problem->sequences.value(), count, axes.group_heads,
                                  problem->value_size);
  };
  const Buffer scratch = call.next_result("scratch");
  const int64_t fixed_parts = fixed_split_parts(call, axes, *problem);
  const int64_t words = call.require_scratch(scratch, ffi::S32, axes.split, words_for(fixed_parts));
  const int64_t room = (words - words_for(0)) / (words_for(1) - words_for(0));
  const bool may_split = !problem->reproducible && !problem->tangents.query;
  problem->parts =
      (may_split ? min(max<int64_t>(parts, 0), room) : fixed_parts) * axes.split_batch();
  problem->scratch = static_cast<int*>(scratch.data);
}

void decode_gradients(Call& call, const Axes& axes, BackwardProblem* problem) {
  const ForwardProblem& forward = problem->forward;
  const Buffer query = call.next_result("dq");
  const Buffer key = call.next_result("dk");
  const Buffer value = call.next_result("dv");
  const Shape key_rows = joined(axes.split, {axes.row_blocks * axes.shared, forward.keys});

  problem->dq_type =
      decode_wide_or_narrow(call, query, joined(axes.of_rows(), {forward.head_size}), forward);
  problem->dq = query.data;
  problem->dkv = {decode_wide_or_narrow(call, key, joined(key_rows, {forward.head_size}), forward),
                  key.data, value.data};
  call.require_layout(value, key.type, joined(key_rows, {forward.value_size}));
  call.require_alignment(value);
}

void decode_dkv_partials(Call& call, const Axes& axes, BackwardProblem* problem) {
  const ForwardProblem& forward = problem->forward;
  problem->max_partials = call.attribute<int32_t>("parts");
  call.require(problem->max_partials > 0, "parts must be positive");
  const bool splits_all = problem->max_partials > 1;
  if (!splits_all && !call.attribute_or("has_dkv_partials", false)) return;
  call.require(!splits_all || problem->key_rows() <= kMaxDkvPartialRows,
               "parts must be 1 with so many keys");
  const Buffer buffer = call.next_result("dkv_partials");
  const int64_t needed = scratch::dkv_partials_words(
      axes.shared, forward.keys, problem->max_partials, forward.head_size, forward.value_size);
  const int64_t words = call.require_scratch(buffer, ffi::F32, axes.split, splits_all * needed);
  problem->partials_scratch = static_cast<float*>(buffer.data);
  problem->partials_words = words * element_count(axes.split);
}

}  // namespace

Status decode(Call& call, ForwardCall* whole) {
  ForwardProblem* const problem = &whole->problem;
  const Axes axes = decode_inputs(call, problem);
  call.require(!problem->is_mla || problem->is_paged(), "latents need pages, or lists of keys");
  const Buffer out = call.next_result("out");
  if (is_8_bit(problem->query_type) && out.type == ffi::F16)
    problem->input_type = DataType::kFloat16;
  decode_state(call, axes, out, call.next_result("lse"), problem);
  decode_low_parts(call, axes, &Call::next_result, problem);
  decode_max_logits(call, axes, problem);
  if (!call.ok() || problem->is_short) return call.finish();
  // A float32 output may be merged with others, and that differentiated.
  problem->sums_rounded_probs =
      problem->out_low || (problem->out_type == DataType::kFloat32 && !problem->is_paged() &&
                           !is_8_bit(problem->key_type) && !problem->tangents.query);

  decode_plan(call, axes, problem);
  decode_float16_scratch(call, axes, false, problem);
  if (call.attribute<bool>("has_totals")) {
    const Buffer o_accum = call.next_result("o_accum");
    const int64_t words =
        call.require_scratch(o_accum, ffi::F32, axes.split, scratch::kOAccumSlotWords);
    problem->o_accum = static_cast<float*>(o_accum.data);
    problem->o_accum_slots =
        min<int64_t>(element_count(axes.split) * words / scratch::kOAccumSlotWords, INT_MAX);
  }
  decode_block_lists(call, axes, false, problem);
  if (call.ok() && has(call, Optional::kServing))
    decode_serving_step(call, axes, problem, &whole->step);
  return call.finish();
}

Status decode(Call& call, BackwardProblem* problem) {
  ForwardProblem& forward = problem->forward;
  const Axes axes = decode_inputs(call, &forward);
  call.require(!forward.is_paged(), "pages have no gradient");
  call.require(!forward.is_mla, "latents have gradients only with lists of keys");
  call.require(!is_8_bit(forward.key_type), "8-bit inputs have no gradient");
  if (!forward.is_short) {
    const Buffer out = call.next_operand("out");
    decode_state(call, axes, out, call.next_operand("lse"), &forward);
    decode_low_parts(call, axes, &Call::next_operand, &forward);
  }
  problem->is_part = call.attribute_or("is_part", false);

  decode_cotangents(call, axes, forward, &problem->dout, &problem->dlse);
  decode_gradients(call, axes, problem);
  if (!call.ok()) return call.finish();
  decode_option_gradients(call, axes, problem);
  decode_table_gradients(call, axes, problem);
  if (forward.is_short) return call.finish();

  const Buffer scratch = call.next_result("scratch");
  problem->scratch = BackwardScratch::of(forward, scratch.data);
  call.require_scratch(
      scratch, ffi::F32, axes.split,
      scratch::dq_accum_words(axes.shared, axes.queries, axes.group_heads, forward.head_size));
  if (forward.options.rows) {
    const Buffer block_bounds = call.next_result("block_bounds");
    call.require_scratch(
        block_bounds, ffi::S32, axes.split,
        scratch::block_bounds_words(axes.shared, axes.queries, forward.keys, axes.group_heads));
    problem->block_bounds = BlockBounds::of(forward, block_bounds.data);
  } else if (!forward.is_dense()) {
    const Buffer ranges = call.next_result("row_ranges");
    call.require_scratch(ranges, ffi::S32, axes.split,
                         scratch::row_ranges_words(axes.shared, axes.queries, forward.keys));
    problem->ranges = RowRanges::of(forward, ranges.data);
  }
  decode_dkv_partials(call, axes, problem);
  decode_float16_scratch(call, axes, true, &forward);
  decode_block_lists(call, axes, true, &forward);
  // A tile has one list, so heads with masks of their own must have tiles of their own.
  BlockLists& lists = forward.options.lists;
  if (lists.entries && lists.shape.group_heads > 1 && problem->max_partials < forward.group_heads)
    lists = {};
  return call.finish();
}

}  // namespace fmha
