// What the FFI decoders of attention's operands share.
#pragma once

#include "core/problem/backward_problem.h"
#include "core/problem/serving_step.h"
#include "ffi/call.h"

namespace fmha {

// The bits of the attribute `optional_operands`, in the order in which the operands come. A handler
// ignores attributes that it does not know, but refuses such bits, so whatever changes results has
// one.
enum class Optional {
  kQueryLengths,
  kKeyLengths,
  kFirstQueryPositions,
  kScales,
  kQueryOffsets,
  kKeyOffsets,
  kPages,
  kSinks,
  kRows,
  kKeySegments,
  kMask,
  kBias,
  kSlopes,
  kDropoutSeeds,
  kQueryScales,
  kKeyScales,
  kValueScales,
  kOutScales,
  kLseLow,  // This and the next follow lse, and so are results of the forward pass.
  kOutLow,
  // No operand. The first offset counts, and a page outside the pool makes NaN of its sequence.
  kStrictMetadata,
  kBlockMask,  // The operands of these two follow `kOutScales`.
  kScoreFunction,
  kTangents,   // Of query, key and value. They come last, and make the results tangents too.
  kMaxLogits,  // A result, after the low parts.
  kShort,      // No operand, and no scratch. The backward pass takes no results of the forward one.
  kServing,    // A paged call with the attributes and operands of ffi/decode_serving.cc.
  kDropoutOffsets,  // No operand. A dense call's dropout takes its counters from the row table.
  kCount
};

// The attribute `packing`: which of Q, K and V share an array.
enum Packed { kApart, kStacked, kGrouped, kKeyValue, kLatent };

inline bool has(Call& call, Optional operand) {
  return (call.attribute<uint32_t>("optional_operands") >> int(operand) & 1) != 0;
}

inline PageLayout page_layout_of(Call& call) {
  if (!has(call, Optional::kServing)) {
    const bool has_heads_first =
        has(call, Optional::kPages) && call.attribute<bool>("pages_have_heads_first");
    return has_heads_first ? PageLayout::kHND : PageLayout::kNHD;
  }
  const int layout = call.attribute<int32_t>("page_layout");
  call.require(has(call, Optional::kPages) && is_below(layout, int(PageLayout::kCount)),
               "page_layout is unknown, or the call has no pages");
  return call.ok() ? PageLayout(layout) : PageLayout::kNHD;
}

// The axes of an attention call. XLA partitions the `split` ones, which come first in every shape
// and end with the key heads. Along the `shared` axis, vmap may have left keys or values smaller.
struct Axes {
  Shape split;
  int64_t shared, queries, group_heads;
  // The `ShortBlocks` of a short call. Their partials follow each other along the shared axis.
  int64_t key_blocks = 1, row_blocks = 1;
  // Of a paged call. A joint pool has its values `value_rows` after their keys.
  Buffer key_pool, value_pool;
  int value_rows = 0;

  // In memory the shared axis is outermost, and the key heads follow the tokens.
  int64_t split_batch() const { return element_count(split) / split.back(); }
  Shape of_rows() const { return joined(split, {key_blocks * shared, queries, group_heads}); }
};

// It is the same for all key heads, which are outermost in memory. Only for the partitioner's sake
// may there be more than one.
template <class T>
const T* metadata(Call& call, const Axes& axes, const Buffer& buffer, const Shape& inner) {
  Shape shape = joined(joined(axes.split, {axes.shared}), inner);
  const size_t heads = axes.split.size() - 1;
  if (heads < buffer.shape.size() && buffer.shape[heads] == 1) shape[heads] = 1;
  call.require_layout(buffer, std::is_same_v<T, float> ? xla::ffi::F32 : xla::ffi::S32, shape);
  return static_cast<const T*>(buffer.data);
}

// Reads query, key, value and the options: all that the forward and backward calls share.
Axes decode_inputs(Call& call, ForwardProblem* problem);

// `buffer` is `[*split, *shared, group heads, rows, columns]`, with the shared axes first in
// memory. Along an axis where it is smaller than the call, it holds copies, of which the first is
// used. `sharers` numbers the key heads that use the same part.
PairShape decode_pair_shape(Call& call, const Axes& axes, const Buffer& buffer,
                            AxisMap* sharers = nullptr);

// Checks a buffer that is in float32 or in the inputs' type, and returns which.
DataType decode_wide_or_narrow(Call& call, const Buffer& buffer, const Shape& shape,
                               const ForwardProblem& problem);

void decode_state(Call& call, const Axes& axes, const Buffer& out, const Buffer& lse,
                  ForwardProblem* problem);
// `next` gives a result of the forward pass, or an operand of the backward pass.
void decode_low_parts(Call& call, const Axes& axes, Buffer (Call::*next)(std::string_view),
                      ForwardProblem* problem);
void decode_cotangents(Call& call, const Axes& axes, const ForwardProblem& problem,
                       const void** dout, const float** dlse);

// The operands from the sinks on.
void decode_score_options(Call& call, const Axes& axes, ForwardProblem* problem);

// The types of query, key and value, and the scales of those that have 8 bits.
void decode_types(Call& call, const Buffer& query, const Buffer& key, const Buffer& value,
                  ForwardProblem* problem);
void decode_scales(Call& call, const Axes& axes, ForwardProblem* problem);

// The operands of a block mask and a score function, and their results.
void decode_block_mask(Call& call, const Axes& axes, ForwardProblem* problem);
void decode_block_lists(Call& call, const Axes& axes, bool is_backward, ForwardProblem* problem);
void decode_score_function(Call& call, const Axes& axes, ForwardProblem* problem);
void require_dscore(Call& call);
void decode_table_gradients(Call& call, const Axes& axes, BackwardProblem* problem);

// The last operands and results of a paged call.
void decode_serving_step(Call& call, const Axes& axes, ForwardProblem* problem, ServingStep* step);

// The gradients of the bias and the slopes, where the call has them.
void decode_option_gradients(Call& call, const Axes& axes, BackwardProblem* problem);

}  // namespace fmha
