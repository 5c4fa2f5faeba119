// Decodes what a paged call has for the append and decode kernels.
#include "ffi/attention_axes.h"
#include "ffi/scratch.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

// The bits of the attribute `serving_operands`, in the order in which the operands come.
enum class Serving {
  kKeyScales,
  kValueScales,
  kDraftDepths,
  kScale,
  kSinks,
  kSlopes,
  kOutScales,
  kMask,
  kNewTokens,  // Keys and values. The pools, and any scales by row, are then the last results.
  kRotary,     // Cosines and sines. The result before the pools is scratch for the rotated query.
  kPositions,
  kCount
};

class StepDecoder {
 public:
  StepDecoder(Call& call, const Axes& axes, ForwardProblem* problem, ServingStep* step)
      : call_(call),
        axes_(axes),
        problem_(*problem),
        step_(*step),
        present_(call.attribute<uint32_t>("serving_operands")) {}

  void run() {
    call_.require(present_ >> int(Serving::kCount) == 0,
                  "the call has options from a newer jax_fmha");
    step_.key_scales = optional<float>(Serving::kKeyScales, "cache_key_scales", {1});
    step_.value_scales = optional<float>(Serving::kValueScales, "cache_value_scales", {1});
    step_.draft_depths = optional<int>(Serving::kDraftDepths, "draft_depths", {axes_.queries});
    read_options();
    if (problem_.max_decode_queries != 0) read_scratch();
    if (has(Serving::kNewTokens)) read_append();
  }

 private:
  bool has(Serving operand) const { return present_ >> int(operand) & 1; }

  // In memory: the shared axis, the batch, the key heads and `inner`. Where it is smaller than the
  // call, it holds copies.
  template <class T>
  Compact<T> compact(const Buffer& buffer, const Shape& inner) {
    const ffi::DataType type = std::is_same_v<T, float> ? ffi::F32
                               : std::is_same_v<T, int> ? ffi::S32
                                                        : ffi::PRED;
    const Shape leading = buffer.leading_axes(inner.size());
    call_.require_layout(buffer, type, joined(leading, inner));
    call_.require(leading.size() == axes_.split.size() + 1 && element_count(buffer.shape) > 0,
                  buffer.name, " is empty or lacks axes");
    if (!call_.ok()) return {};
    const int64_t shared = leading.back(), heads = leading.end()[-2], size = element_count(inner);
    const bool has_batch = std::equal(axes_.split.begin(), axes_.split.end() - 1, leading.begin());
    call_.require(shared == 1 || (has_batch && shared == axes_.shared), buffer.name,
                  " does not broadcast to the batch");
    return {static_cast<const T*>(buffer.data),
            FastDivmod(has_batch && call_.ok() ? shared * axes_.split_batch() : 1), heads * size,
            heads == problem_.key_heads ? size : 0};
  }

  template <class T>
  Compact<T> optional(Serving operand, std::string_view name, const Shape& inner) {
    return has(operand) ? compact<T>(call_.next_operand(name), inner) : Compact<T>{};
  }

  void read_options() {
    DecodeOptions& options = step_.options;
    options.scales = optional<float>(Serving::kScale, "decode_scale", {1});
    options.sinks = optional<float>(Serving::kSinks, "decode_sinks", {axes_.group_heads});
    options.slopes = optional<float>(Serving::kSlopes, "decode_slopes", {axes_.group_heads});
    options.out_scales =
        optional<float>(Serving::kOutScales, "decode_out_scales", {axes_.group_heads});
    options.soft_cap = call_.attribute_or("decode_soft_cap", 0.f);
    if (!has(Serving::kMask)) return;
    const Buffer mask = call_.next_operand("decode_mask");
    call_.require(mask.size(-1) <= kMaxTokens, "decode_mask has over ", kMaxTokens, " columns");
    options.mask = compact<uint8_t>(mask, {axes_.queries, mask.size(-1)});
    options.mask_keys = mask.size(-1);
  }

  void read_scratch() {
    const int most = problem_.max_decode_queries,
              size = max(problem_.head_size, problem_.value_size);
    call_.require(most > 0 &&
                      int64_t{most} * problem_.group_heads <=
                          max_decode_rows(problem_.is_mla ? kMaxMlaValueSize : size) &&
                      DecodeBatch::max_sequences(problem_) > 0 &&
                      bytes_of(problem_.query_type) == 2 && !problem_.options.function &&
                      !problem_.options.mask.table,
                  "decode_queries does not suit the call's sizes, types or options");
    step_.decodes_all = !problem_.query_offsets.values && problem_.queries <= most;
    const int rows = min(most, problem_.queries) * problem_.group_heads;
    const Buffer buffer = call_.next_result("decode_scratch");
    const int64_t words = call_.require_scratch(
        buffer, ffi::S32, axes_.split,
        scratch::decode_words(rows, problem_.keys, problem_.value_size, problem_.reproducible));
    step_.scratch = static_cast<int*>(buffer.data),
    step_.scratch_words = words * element_count(axes_.split);
  }

  void read_append() {
    call_.require(!problem_.is_mla && !is_8_bit(problem_.query_type),
                  "new tokens do not go with latents or 8-bit queries");
    const ffi::DataType type = problem_.query_type == DataType::kFloat32   ? ffi::F32
                               : problem_.query_type == DataType::kFloat16 ? ffi::F16
                                                                           : ffi::BF16;
    const auto rows = [&](const Buffer& buffer, const Shape& shape) {
      call_.require_layout(buffer, type, shape);
      call_.require_alignment(buffer);
      return buffer.data;
    };
    const Shape tokens = joined(axes_.split, {axes_.shared, axes_.queries});
    step_.keys.tokens = rows(call_.next_operand("new_key"), joined(tokens, {problem_.head_size}));
    step_.values.tokens =
        rows(call_.next_operand("new_value"), joined(tokens, {problem_.value_size}));
    if (has(Serving::kRotary)) {
      read_rotary();
      step_.unrotated_query = problem_.query;
      problem_.query =
          rows(call_.next_result("rotated_query"), joined(axes_.of_rows(), {problem_.head_size}));
    }
    read_pools();
  }

  void read_rotary() {
    Rotary& rotary = step_.rotary;
    const Buffer cos = call_.next_operand("cos"), sin = call_.next_operand("sin");
    const Shape table = {cos.size(-2), cos.size(-1)};
    call_.require(table[0] <= INT_MAX && 2 * table[1] <= problem_.head_size &&
                      2 * table[1] % Rotary::kSizeMultiple == 0,
                  "cos must turn a multiple of ", Rotary::kSizeMultiple,
                  " columns, and no more than a head has");
    call_.require_alignment(cos), call_.require_alignment(sin);
    rotary = {compact<float>(cos, table),
              compact<float>(sin, table),
              optional<int>(Serving::kPositions, "positions", {axes_.queries}),
              int(table[0]),
              int(2 * table[1]),
              call_.attribute<bool>("rotary_is_interleaved")};
  }

  // From here on, the kernels use the results in place of their operands.
  void read_pools() {
    const auto in_place = [&](std::string_view name, const void* operand, ffi::DataType type,
                              const Shape& shape, int bytes) {
      const Buffer result = call_.next_result(name);
      call_.require_layout(result, type, shape);
      call_.require_alignment(result);
      if (result.data != operand)
        step_.copies[copies_++] = {result.data, operand, size_t(element_count(shape) * bytes)};
      return result.data;
    };
    const auto pool_of = [&](const Buffer& pool) {
      return in_place("pool", pool.data, pool.type, pool.shape, bytes_of(problem_.key_type));
    };
    const auto scales_of = [&](const BlockScales& scales, const Buffer& pool) {
      return static_cast<float*>(scales.is_by_row ? in_place("pool_scales", scales.values, ffi::F32,
                                                             pool.leading_axes(1), sizeof(float))
                                                  : nullptr);
    };
    NewTokens &keys = step_.keys, &values = step_.values;
    keys.pool = pool_of(axes_.key_pool);
    keys.pool_scales = scales_of(problem_.key_scales, axes_.key_pool);
    if (const int64_t rows = axes_.value_rows) {
      values.pool =
          static_cast<char*>(keys.pool) + rows * problem_.head_size * bytes_of(problem_.key_type);
      values.pool_scales = keys.pool_scales ? keys.pool_scales + rows : nullptr;
    } else {
      values.pool = pool_of(axes_.value_pool);
      values.pool_scales = scales_of(problem_.value_scales, axes_.value_pool);
    }
    problem_.key = keys.pool, problem_.value = values.pool;
    if (keys.pool_scales) problem_.key_scales.values = keys.pool_scales;
    if (values.pool_scales) problem_.value_scales.values = values.pool_scales;
  }

  Call& call_;
  const Axes& axes_;
  ForwardProblem& problem_;
  ServingStep& step_;
  const uint32_t present_;
  int copies_ = 0;
};

}  // namespace

void decode_serving_step(Call& call, const Axes& axes, ForwardProblem* problem, ServingStep* step) {
  StepDecoder(call, axes, problem, step).run();
}

}  // namespace fmha
