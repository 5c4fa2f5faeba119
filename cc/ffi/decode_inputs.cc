// Decodes Q, K and V (separate, packed or MLA), lengths, varlen offsets and the paged KV cache.
#include "core/scheduler/short_tile.h"
#include "ffi/attention_axes.h"

namespace fmha {
namespace {

template <class T>
PerElement<T> decode_per_element(Call& call, const Axes& axes, std::string_view name,
                                 Optional operand, T constant) {
  return {has(call, operand) ? metadata<T>(call, axes, call.next_operand(name), {}) : nullptr,
          constant};
}

void decode_options(Call& call, const Axes& axes, ForwardProblem* problem) {
  const auto window_side = [&](std::string_view name) {
    const int64_t side = call.attribute<int64_t>(name);
    return side < 0 ? Window::kUnbounded : min(side, Window::kUnbounded);
  };
  problem->window = {window_side("window_left"), window_side("window_right")};

  problem->reproducible = call.attribute<bool>("reproducible");
  problem->approximates_exp = call.attribute_or("approximates_exp", false);
  problem->sm_margin = call.attribute_or<int32_t>("sm_margin", 0);
  call.require(problem->sm_margin >= 0, "sm_margin is negative");

  call.require(call.attribute<uint32_t>("optional_operands") >> int(Optional::kCount) == 0,
               "the call has options from a newer jax_fmha");
  problem->query_lengths =
      decode_per_element(call, axes, "query_lengths", Optional::kQueryLengths, problem->queries);
  problem->key_lengths =
      decode_per_element(call, axes, "key_lengths", Optional::kKeyLengths, problem->keys);
  problem->first_query_positions =
      decode_per_element(call, axes, "first_query_position", Optional::kFirstQueryPositions,
                         call.attribute<int32_t>("first_query_position"));
  problem->scales =
      decode_per_element(call, axes, "scale", Optional::kScales, call.attribute<float>("scale"));
}

// `pool` is a pool's pages and their size.
void decode_pages(Call& call, Axes& axes, const Shape& pool, ForwardProblem* problem) {
  const int sequences = problem->sequences.value();
  const Buffer table = call.next_operand("page_table");
  const int64_t width = table.size(-1), count = pool[0], size = pool[1];
  Pages& pages = problem->pages;
  pages.table = metadata<int>(call, axes, table, {sequences, width});
  pages.lengths = metadata<int>(call, axes, call.next_operand("page_lengths"), {sequences});
  call.require(width > 0 && width <= kMaxTokens / size, "page_table must hold from 1 to ",
               kMaxTokens, " tokens for each sequence");
  const int64_t pools = max(problem->key_batch.count, problem->value_batch.count);
  const PageLayout layout = page_layout_of(call);
  call.require(pools * count * size * problem->key_heads * (1 + is_joint(layout)) <= kMaxRows,
               "a pool has over ", kMaxRows, " rows");
  if (!call.ok()) return;

  problem->keys = width * size;
  pages.table_width = width, pages.count = count, pages.size = FastDivmod(size);
  pages.spoils_bad_sequences = has(call, Optional::kStrictMetadata);
  // TMA counts through the pages of all pools with one stride.
  pages.box_rows = layout == PageLayout::kHPND && pools > 1 ? 1 : Pages::box_rows_for(size);
  axes.value_rows = pages.lay_out(layout, problem->key_heads);
  const int row_bytes = problem->head_size * bytes_of(problem->key_type);
  problem->value = static_cast<const char*>(problem->value) + int64_t{axes.value_rows} * row_bytes;
  if (!has(call, Optional::kServing)) return;
  // Just over log2 of `kMaxProb` in tile/softmax.cuh, past which the row max must move anyway.
  if (problem->reproducible) problem->row_max_slack = 10.01f;
  problem->max_decode_queries = call.attribute<int32_t>("decode_queries");
}

void decode_sequences(Call& call, Axes& axes, const Shape& key_axes, ForwardProblem* problem) {
  call.require(has(call, Optional::kKeyOffsets) ==
                   (has(call, Optional::kQueryOffsets) && !has(call, Optional::kPages)),
               "query_offsets need either key_offsets or pages");
  if (has(call, Optional::kQueryOffsets)) {
    const Buffer offsets = call.next_operand("query_offsets");
    const int64_t count = offsets.size(-1) - 1;
    call.require(count > 0 && count <= kMaxTokens / problem->batch,
                 "query_offsets must mark from 1 to ", kMaxTokens, " sequences");
    if (!call.ok()) return;
    const auto decode_offsets = [&](const Buffer& buffer, int tokens) {
      return Offsets{metadata<int>(call, axes, buffer, {count + 1}), static_cast<int>(count),
                     tokens, has(call, Optional::kStrictMetadata)};
    };
    problem->sequences = FastDivmod(count);
    problem->query_offsets = decode_offsets(offsets, problem->queries);
    if (has(call, Optional::kKeyOffsets)) {
      problem->key_offsets = decode_offsets(call.next_operand("key_offsets"), problem->keys);
    }
  }
  if (has(call, Optional::kPages)) decode_pages(call, axes, key_axes, problem);
}

struct Arrays {
  Buffer query, key, value;
  RowSteps query_steps, key_steps;
  int query_gap = 0;
  Buffer joint_pool;
};

// Describes a packed array `[*split, shared, tokens, slots, size]` as if its parts were operands of
// their own. In memory the key heads come just before the slots if it is grouped, and else after.
Arrays take_arrays(Call& call) {
  const int packed = call.attribute<int32_t>("packing");
  Arrays arrays = {call.next_operand("query")};
  const int heads = arrays.query.size(-5), group_heads = arrays.query.size(-2);
  arrays.query_steps = {static_cast<int>(int64_t{heads} * group_heads), 1};
  if (packed == kLatent) {
    arrays.key = arrays.value = call.next_operand("latents");
    arrays.value.shape =
        joined(arrays.key.leading_axes(1), {call.attribute<int32_t>("value_size")});
    call.require(
        page_layout_of(call) < PageLayout::kHPND && arrays.value.size(-1) <= arrays.key.size(-1),
        "latents need the layout NHD, and rows of at least value_size");
    return arrays;
  }
  if (packed == kApart && is_joint(page_layout_of(call))) {
    const Buffer pool = arrays.key = arrays.joint_pool = call.next_operand("pool");
    call.require(pool.size(-3) == 2, "a joint pool must have an axis for keys and values");
    arrays.key.shape = joined(pool.leading_axes(3), {pool.size(-2), pool.size(-1)});
    arrays.value = arrays.key;
    return arrays;
  }
  if (packed == kApart) {
    arrays.key = call.next_operand("key"), arrays.value = call.next_operand("value");
    arrays.key_steps = {heads, 1};
    return arrays;
  }

  const Buffer whole = packed == kKeyValue ? call.next_operand("key_value") : arrays.query;
  const int64_t slots = whole.size(-2), size = whole.size(-1);
  const bool is_known = (packed == kStacked && slots == 3) || (packed == kGrouped && slots >= 3) ||
                        (packed == kKeyValue && slots == 2);
  call.require(is_known && !has(call, Optional::kPages) &&
                   (whole.type == xla::ffi::F16 || whole.type == xla::ffi::BF16),
               whole.name, " does not match the attribute packing");
  if (!call.ok()) return arrays;
  const auto part = [&](int64_t slot) {
    char* const first = static_cast<char*>(whole.data) +
                        slot * (packed == kGrouped ? 1 : heads) * size * sizeof(uint16_t);
    return Buffer{whole.name, first, whole.type, joined(whole.leading_axes(2), {size})};
  };
  arrays.key = part(slots - 2), arrays.value = part(slots - 1);
  arrays.key_steps = {static_cast<int>(heads * slots), packed == kGrouped ? int(slots) : 1};
  if (packed != kKeyValue) {
    arrays.query.shape.end()[-2] = slots - 2;
    arrays.query_steps.token = arrays.key_steps.token;
    arrays.query_gap = packed == kGrouped ? 2 : 0;
  }
  return arrays;
}

void decode_short_blocks(Call& call, const ForwardProblem& problem, Axes* axes) {
  const ShortBlocks blocks(problem);
  axes->row_blocks = blocks.of_rows, axes->key_blocks = blocks.of_keys;
  const int64_t heads = int64_t{problem.batch} * problem.key_heads;
  const int64_t rows = max(problem.queries * problem.group_heads * axes->key_blocks,
                           problem.keys * axes->row_blocks);
  call.require(!has(call, Optional::kQueryOffsets) && !has(call, Optional::kPages) &&
                   rows <= kMaxRows / heads,
               "a short call must be dense, with at most ", kMaxRows, " rows in a result");
}

void decode_tangents(Call& call, const Arrays& arrays, ForwardProblem* problem) {
  call.require(call.attribute<int32_t>("packing") == kApart && !problem->is_paged() &&
                   !is_8_bit(problem->key_type),
               "packed arrays, pages and 8-bit inputs have no tangents");
  require_dscore(call);
  const auto tangent_of = [&](const Buffer& primal, std::string_view name) {
    const Buffer tangent = call.next_operand(name);
    call.require_layout(tangent, primal.type, primal.shape);
    call.require_alignment(tangent);
    return tangent.data;
  };
  problem->tangents = {tangent_of(arrays.query, "query_tangent"),
                       tangent_of(arrays.key, "key_tangent"),
                       tangent_of(arrays.value, "value_tangent"), problem->sinks};
  problem->sinks = nullptr;
}

}  // namespace

Axes decode_inputs(Call& call, ForwardProblem* problem) {
  const Arrays arrays = take_arrays(call);
  const Buffer &query = arrays.query, &key = arrays.key, &value = arrays.value;
  Axes axes = {query.leading_axes(4), query.size(-4), query.size(-3), query.size(-2)};
  const int64_t head_size = query.size(-1), value_size = value.size(-1);
  const Shape key_axes =
      has(call, Optional::kPages) ? Shape{key.size(-3), key.size(-2)} : Shape{key.size(-2)};
  const int shared_axis = -2 - static_cast<int>(key_axes.size());
  const int64_t key_shared = key.size(shared_axis), value_shared = value.size(shared_axis);
  const int64_t keys = key_axes.back();
  const auto key_shape = [&](int64_t shared, int64_t size) {
    return joined(joined(joined(axes.split, {shared}), key_axes), {size});
  };

  decode_types(call, query, key, value, problem);
  problem->is_mla = call.attribute<int32_t>("packing") == kLatent;
  call.require_layout(key, key.type, key_shape(key_shared, head_size));
  call.require_layout(value, value.type, key_shape(value_shared, value_size));
  const int multiple = is_8_bit(problem->key_type) ? 16 : 8;
  for (const Buffer* buffer : {&query, &key, &value}) {
    call.require_alignment(*buffer);
    call.require(!axes.split.empty() && element_count(buffer->shape) > 0, buffer->name,
                 " is empty or lacks axes");
    const int largest = !problem->is_mla   ? kMaxHeadSize
                        : buffer == &value ? kMaxMlaValueSize
                                           : kMaxMlaHeadSize;
    call.require(buffer->size(-1) % multiple == 0 && buffer->size(-1) <= largest, buffer->name,
                 " must have a head size that is a multiple of ", multiple, ", up to ", largest);
  }
  if (!call.ok()) return axes;

  const int64_t key_heads = axes.split.back();
  call.require(axes.shared % key_shared == 0 && axes.shared % value_shared == 0,
               "the shared axis of key and value must divide the query's");
  call.require(max(axes.queries, keys) <= kMaxTokens, "a sequence has over ", kMaxTokens,
               " tokens");
  call.require(key_heads * axes.group_heads <= kMaxHeads, "query has over ", kMaxHeads, " heads");
  call.require(element_count(axes.of_rows()) <= kMaxRows, "query has over ", kMaxRows, " rows");
  if (!call.ok()) return axes;

  problem->batch = axes.shared * axes.split_batch();
  problem->queries = axes.queries;
  problem->keys = keys;
  problem->query_heads = key_heads * axes.group_heads;
  problem->key_heads = key_heads;
  problem->group_heads = axes.group_heads;
  problem->head_size = head_size;
  problem->value_size = value_size;
  problem->query = query.data;
  problem->key = key.data;
  problem->value = value.data;
  problem->query_steps = arrays.query_steps;
  problem->key_steps = arrays.key_steps;
  problem->query_gap = arrays.query_gap;
  // Keys vary along the inner part of the shared axis, and values along the outer part.
  problem->key_batch =
      BatchSharing::of(1, axes.shared / key_shared, key_shared * axes.split_batch());
  problem->value_batch =
      BatchSharing::of(value_shared, axes.shared / value_shared, axes.split_batch());
  problem->is_short = has(call, Optional::kShort);
  if (problem->is_short && call.ok()) decode_short_blocks(call, *problem, &axes);
  axes.key_pool = arrays.joint_pool.shape.empty() ? key : arrays.joint_pool,
  axes.value_pool = value;
  decode_options(call, axes, problem);
  decode_sequences(call, axes, key_axes, problem);
  if (call.ok()) decode_score_options(call, axes, problem);
  if (call.ok()) decode_scales(call, axes, problem);
  if (call.ok()) decode_block_mask(call, axes, problem);
  if (call.ok()) decode_score_function(call, axes, problem);
  if (call.ok() && has(call, Optional::kTangents)) decode_tangents(call, arrays, problem);
  return axes;
}

}  // namespace fmha
