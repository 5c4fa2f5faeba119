// Decodes sinks, the row table, masks, score mods and dropout, and their gradients.
#include "core/dispatch/features.h"
#include "ffi/attention_axes.h"
#include "ffi/scratch.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

// Builds an `AxisMap`, from the innermost axis outwards.
class AxisMapBuilder {
 public:
  // `stride` is 0 for an axis that the map leaves out. Returns false if the runs are too many.
  bool add(int size, int stride) {
    const int inner = inner_;
    inner_ *= size;
    if (size == 1 || stride == 0) return true;
    if (map_.run_count > 0) {
      AxisMap::Run& last = map_.runs[map_.run_count - 1];
      if (last.inner.value() * last.size.value() == inner) {
        last.size = FastDivmod(last.size.value() * size);
        return true;
      }
    }
    if (map_.run_count == AxisMap::kMaxRuns) return false;
    map_.runs[map_.run_count++] = {FastDivmod(inner), FastDivmod(size), stride};
    return true;
  }

  const AxisMap& map() const { return map_; }

 private:
  AxisMap map_{};
  int inner_ = 1;
};

template <class T>
const T* per_head(Call& call, const Axes& axes, std::string_view name, Optional operand) {
  if (!has(call, operand)) return nullptr;
  const Buffer buffer = call.next_operand(name);
  const Shape heads = joined(axes.split, {axes.shared, axes.group_heads});
  if constexpr (std::is_same_v<T, HeadSeed>) {
    call.require_layout(buffer, ffi::U32, joined(heads, {2}));
    call.require_alignment(buffer);
  } else {
    call.require_layout(buffer, ffi::F32, heads);
  }
  return static_cast<const T*>(buffer.data);
}

MaskBits decode_mask(Call& call, const Axes& axes) {
  const Buffer words = call.next_operand("mask_words"), cells = call.next_operand("mask_cells");
  call.require(words.type == ffi::U32 && cells.type == ffi::U8,
               "mask_words must be uint32, and mask_cells uint8");
  return {static_cast<const uint32_t*>(words.data), static_cast<const uint8_t*>(cells.data),
          nullptr, decode_pair_shape(call, axes, words), decode_pair_shape(call, axes, cells)};
}

BiasArray decode_bias(Call& call, const Axes& axes, DataType query_type) {
  const Buffer bias = call.next_operand("bias");
  const DataType type = call.floating_type_of(bias);
  call.require(type == query_type || type == DataType::kFloat32,
               "bias must be float32 or have the query's type");
  call.require(bias.size(-1) % BiasArray::kChunkColumns == 0,
               "the rows of bias must be multiples of ", BiasArray::kChunkColumns, " long");
  call.require_alignment(bias);
  return {bias.data, type == DataType::kFloat32, decode_pair_shape(call, axes, bias)};
}

}  // namespace

PairShape decode_pair_shape(Call& call, const Axes& axes, const Buffer& buffer, AxisMap* sharers) {
  // The attribute starts with a 1, since it cannot be empty.
  const auto listed = call.attribute<ffi::Span<const int64_t>>("shared_axes");
  const Shape shared(listed.begin() + (listed.size() > 0), listed.end());
  const Shape full = joined(axes.split, shared), own = buffer.leading_axes(3);
  call.require(element_count(shared) == axes.shared && own.size() == full.size() &&
                   element_count(buffer.shape) > 0,
               buffer.name, " is empty, or does not match the attribute shared_axes");
  call.require(buffer.size(-3) <= axes.group_heads && buffer.size(-2) <= INT_MAX &&
                   buffer.size(-1) <= kMaxTokens + BiasArray::kChunkColumns,
               buffer.name, " has too many heads or tokens");

  AxisMapBuilder present, absent;
  int stride = 1, sharer_stride = 1;
  for (size_t step = 0; step < full.size() && call.ok(); ++step) {
    const size_t axis = (axes.split.size() + full.size() - 1 - step) % full.size();
    call.require(own[axis] <= full[axis], buffer.name, " is larger than the batch");
    const bool is_present = own[axis] == full[axis];
    const bool fits = present.add(full[axis], is_present ? stride : 0) &&
                      absent.add(full[axis], is_present ? 0 : sharer_stride);
    call.require(fits, buffer.name, " may broadcast along at most ", AxisMap::kMaxRuns,
                 " separate runs of batch axes, and span as many");
    stride *= own[axis], sharer_stride *= is_present ? 1 : full[axis];
  }
  if (sharers) *sharers = absent.map();
  return {present.map(), static_cast<int>(buffer.size(-3)), static_cast<int>(buffer.size(-2)),
          static_cast<int>(buffer.size(-1))};
}

void decode_score_options(Call& call, const Axes& axes, ForwardProblem* problem) {
  ScoreOptions& options = problem->options;
  problem->sinks = per_head<float>(call, axes, "sinks", Optional::kSinks);
  if (has(call, Optional::kRows)) {
    const Buffer rows = call.next_operand("rows");
    options.rows = metadata<RowInfo>(call, axes, rows, {axes.queries, sizeof(RowInfo) / 4});
    call.require_alignment(rows);
  }
  if (has(call, Optional::kKeySegments)) {
    options.key_segments =
        metadata<int>(call, axes, call.next_operand("key_segments"), {problem->keys});
  }
  if (has(call, Optional::kMask)) options.mask = decode_mask(call, axes);
  if (has(call, Optional::kBias)) options.bias = decode_bias(call, axes, problem->query_type);
  options.slopes = per_head<float>(call, axes, "slopes", Optional::kSlopes);
  options.dropout.seeds = per_head<HeadSeed>(call, axes, "dropout_seeds", Optional::kDropoutSeeds);
  if (options.dropout.seeds) {
    options.dropout.set_threshold(call.attribute<uint32_t>("dropout_threshold"));
    options.dropout.factor = call.attribute<float>("dropout_factor");
  }
  options.dropout.has_offsets = has(call, Optional::kDropoutOffsets);
  call.require(!options.dropout.has_offsets || (problem->is_dense() && !problem->is_short),
               "only dense calls that are not short take dropout offsets");
  options.soft_cap = call.attribute_or("soft_cap", 0.f);
  options.has_row_masks = call.attribute<bool>("has_row_masks") || options.key_segments ||
                          options.mask.words || has(call, Optional::kBlockMask);

  const bool is_plain =
      features_of(options) == 0 && !options.has_row_masks && !has(call, Optional::kScoreFunction);
  const bool can_do_without = problem->is_short && !options.has_row_masks;
  call.require(is_plain || can_do_without || options.rows,
               "masks, score mods and dropout need a row table");
  call.require(problem->is_dense() || !(options.key_segments || options.bias.values),
               "only dense calls take key_segments or a bias");
}

void decode_block_mask(Call& call, const Axes& axes, ForwardProblem* problem) {
  if (!has(call, Optional::kBlockMask)) return;
  MaskBits& mask = problem->options.mask;
  const Buffer table = call.next_operand("mask_table"), words = call.next_operand("mask_words");
  call.require(!mask.words, "a call has one mask at most");
  call.require(table.type == ffi::S32 && element_count(table.leading_axes(1)) <= kMaxRows,
               "mask_table must be int32, with at most ", kMaxRows, " rows");
  call.require_layout(words, ffi::U32,
                      joined(table.leading_axes(2), {words.size(-2), MaskBits::kBlockWords}));
  mask = {static_cast<const uint32_t*>(words.data), nullptr,
          static_cast<const int*>(table.data),      decode_pair_shape(call, axes, words),
          decode_pair_shape(call, axes, table),     call.attribute<int32_t>("mask_block_rows")};
  call.require(mask.block_rows > 0 && mask.block_rows <= MaskBits::kBlockSide,
               "mask_block_rows must be from 1 to ", MaskBits::kBlockSide);
}

void decode_block_lists(Call& call, const Axes& axes, bool is_backward, ForwardProblem* problem) {
  if (!call.attribute_or("has_block_lists", false)) return;
  ScoreOptions& options = problem->options;
  const Buffer buffer = call.next_result("block_lists");
  const int64_t heads = options.mask.cell_shape.group_heads;
  const auto [tiles, words] =
      scratch::block_lists_shape(problem->queries, problem->keys, is_backward);
  call.require(options.mask.table && problem->is_dense(),
               "block_lists need a dense call with a mask_table");
  call.require_layout(buffer, ffi::S32, joined(buffer.leading_axes(3), {heads, tiles, words}));
  call.require_alignment(buffer);
  call.require(heads * tiles * problem->batch * problem->key_heads <= kMaxRows,
               "block_lists are too many");
  BlockLists& lists = options.lists;
  lists.entries = static_cast<ListedBlock*>(buffer.data);
  lists.shape = decode_pair_shape(call, axes, buffer, &lists.sharers);
  lists.shape.columns /= sizeof(ListedBlock) / sizeof(int);
}

void decode_option_gradients(Call& call, const Axes& axes, BackwardProblem* problem) {
  const ForwardProblem& forward = problem->forward;
  if (call.attribute<bool>("has_bias_gradient")) {
    const Buffer buffer = call.next_result("dbias");
    const int64_t columns = buffer.size(-1);
    const bool is_transposed =
        buffer.size(-2) == forward.keys && (columns == 1 || columns % DBias::kGroupColumns == 0);
    call.require(forward.options.bias.values && buffer.type == ffi::F32 &&
                     (forward.is_short ? columns == forward.keys : is_transposed),
                 "dbias must be float32, with a row for each key, of one sum or of whole groups; "
                 "or in a short call with a column for each key");
    call.require_alignment(buffer);
    DBias& gradient = problem->dbias;
    gradient.values = static_cast<float*>(buffer.data);
    gradient.count = element_count(buffer.shape);
    gradient.shape = decode_pair_shape(call, axes, buffer, &gradient.sharers);
  }
  if (call.attribute<bool>("has_slope_gradient")) {
    const Buffer buffer = call.next_result("slope_terms");
    call.require(forward.options.slopes != nullptr, "slope_terms need slopes");
    call.require_layout(buffer, ffi::F32,
                        joined(axes.of_rows(), {sizeof(SlopeTerms) / sizeof(float)}));
    problem->slope_terms = static_cast<SlopeTerms*>(buffer.data);
  }
}

}  // namespace fmha
