// Decodes the FFI call that merges attention states.
#include "ffi/decode.h"

namespace fmha {

namespace ffi = xla::ffi;

Status decode(Call& call, MergeProblem* problem) {
  const int arrays = call.attribute<int32_t>("arrays");
  const int inner_rank = call.attribute<int32_t>("inner_rank");
  const bool has_lse = call.attribute<bool>("has_lse");

  // Every shape starts with the outer and the inner axes. In memory, the next lies between them.
  const Buffer out = call.next_result("out");
  const Shape batch = out.leading_axes(2);
  const int64_t groups = out.size(-2), size = out.size(-1), rows = element_count(batch) * groups;
  call.require(1 <= arrays && arrays <= kMaxSeparateParts, "there must be 1 to ", kMaxSeparateParts,
               " arrays of parts");
  call.require(is_below(inner_rank, batch.size() + 1), "inner_rank exceeds the batch axes");
  call.require(0 < rows && rows <= kMaxRows && 0 < size && size <= kMaxTokens,
               "out is empty or too large");
  if (!call.ok()) return call.finish();
  call.require_alignment(out);
  problem->out_type = call.floating_type_of(out);
  problem->out = out.data;
  problem->rows = rows;
  problem->size = size;
  problem->groups = FastDivmod(groups);
  problem->inner = FastDivmod(element_count(Shape(batch.end() - inner_rank, batch.end())));
  problem->is_stacked = arrays == 1;
  if (has_lse) {
    const Buffer lse = call.next_result("lse");
    call.require_layout(lse, ffi::F32, joined(batch, {groups}));
    problem->lse = static_cast<float*>(lse.data);
  }

  const Buffer first = call.next_operand("outs");
  const int64_t stacked = problem->is_stacked ? first.size(-2) : 1;
  call.require(stacked <= kMaxRows, "there are over ", kMaxRows, " parts");
  problem->part_type = call.floating_type_of(first);
  problem->parts = stacked * arrays;
  for (int index = 0; index < arrays; ++index) {
    const Buffer part = index == 0 ? first : call.next_operand("outs");
    call.require_layout(part, first.type, joined(batch, {stacked, size}));
    call.require_alignment(part);
    problem->outs[index] = part.data;
  }
  for (int index = 0; has_lse && index < arrays; ++index) {
    const Buffer part = call.next_operand("lses");
    call.require_layout(part, ffi::F32, joined(batch, {stacked}));
    problem->lses[index] = static_cast<const float*>(part.data);
  }

  if (call.attribute<bool>("has_offsets")) {
    const Buffer offsets = call.next_operand("offsets");
    call.require(problem->is_stacked, "offsets need stacked parts");
    call.require_layout(offsets, ffi::S32, joined(batch, {groups + 1}));
    problem->offsets = static_cast<const int*>(offsets.data);
  } else {
    call.require(groups == 1, "several groups need offsets");
  }
  if (call.attribute<bool>("has_where")) {
    const Buffer where = call.next_operand("where");
    call.require(!problem->is_stacked && has_lse, "where needs separate states");
    call.require_layout(where, ffi::PRED, joined(batch, {1}));
    problem->where = static_cast<const bool*>(where.data);
  }
  return call.finish();
}

}  // namespace fmha
