// Decodes a score function: its list of operations, its tables and their gradients.
#include <algorithm>

#include "ffi/attention_axes.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

constexpr size_t kOpWords = 5;

bool is_well_typed(const ScoreOp& op, const ScoreFunction& function) {
  const auto& [a, b, c] = op.arguments;
  const auto is_value = [&](uint32_t index) {
    return index < function.ops.size() && function.ops[index].code < ScoreOp::kLogit;
  };
  const auto has_type = [&](uint32_t index, ValueType type) {
    return is_value(index) && function.ops[index].type == type;
  };
  const OpSignature& signature = kOpSignatures[op.code];
  const auto is_allowed = [&](ValueType type) { return (signature.types >> int(type) & 1) != 0; };
  if (signature.compares) {
    return op.type == ValueType::kBool && is_value(a) && has_type(b, function.ops[a].type);
  }
  if (!is_allowed(op.type)) return false;
  switch (op.code) {
    case ScoreOp::kLoad:
      return a < function.axes.size() && b < uint32_t(function.tables.tables[a].shape.rows);
    case ScoreOp::kGather:
      return a < function.axes.size() && has_type(b, ValueType::kInt32);
    case ScoreOp::kCast:
    case ScoreOp::kBitcast:
      return is_value(a) && is_allowed(function.ops[a].type);
    case ScoreOp::kSelect:
      return has_type(a, ValueType::kBool) && has_type(b, op.type) && has_type(c, op.type);
    case ScoreOp::kDtable:
    case ScoreOp::kExpect:
      return has_type(a, op.type) && has_type(b, op.type) && function.ops[a].reads_a_table();
    default:
      return std::all_of(op.arguments, op.arguments + signature.operands,
                         [&](uint32_t index) { return has_type(index, op.type); });
  }
}

int64_t columns_along(TableAxis axis, const ForwardProblem& problem) {
  const int64_t queries = problem.queries, keys = problem.keys;
  switch (axis) {
    case TableAxis::kQuery:
      return queries + ScoreTable::kMargin;
    case TableAxis::kKey:
      return keys + ScoreTable::kMargin;
    case TableAxis::kDistance:
      return keys + queries + (problem.is_paged() ? keys : 0) + 2 * ScoreTable::kMargin;
    default:
      return 1;
  }
}

ScoreTable decode_table(Call& call, const Axes& axes, TableAxis axis,
                        const ForwardProblem& problem) {
  const Buffer table = call.next_operand("score_table");
  call.require(table.type == ffi::F32 || table.type == ffi::S32 || table.type == ffi::U32,
               "score_table must be float32, int32 or uint32");
  call.require_layout(table, table.type,
                      joined(table.leading_axes(1), {columns_along(axis, problem)}));
  call.require(element_count(table.shape) <= INT_MAX, "score_table is too large");
  return {static_cast<const uint32_t*>(table.data), decode_pair_shape(call, axes, table)};
}

int count_of(const ScoreFunction& function, int code) {
  return std::count_if(function.ops.begin(), function.ops.end(),
                       [&](const ScoreOp& op) { return op.code == code; });
}

}  // namespace

void decode_score_function(Call& call, const Axes& axes, ForwardProblem* problem) {
  if (!has(call, Optional::kScoreFunction)) return;
  const auto words = call.attribute<ffi::Span<const int64_t>>("score_function");
  call.require(words.size() >= 2 && words[0] == ScoreFunction::kVersion,
               "score_function is from a newer jax_fmha");
  if (!call.ok()) return;
  const uint64_t tables = words[1];
  call.require(tables <= min<uint64_t>(ScoreTables::kMaxCount, words.size() - 2) &&
                   (words.size() - 2 - tables) % kOpWords == 0 &&
                   (words.size() - 2 - tables) / kOpWords <= ScoreFunction::kMaxOps,
               "score_function is cut short, or has too many tables or operations");

  call.score_function = std::make_unique<ScoreFunction>();
  ScoreFunction& function = *call.score_function;
  const int64_t* word = words.begin() + 2;
  for (uint64_t table = 0; table < tables && call.ok(); ++table, ++word) {
    call.require(uint64_t(*word) <= uint64_t(TableAxis::kDistance),
                 "score_function has an unknown axis");
    function.axes.push_back(TableAxis(*word));
    function.tables.tables[table] = decode_table(call, axes, function.axes.back(), *problem);
  }
  for (; word != words.end() && call.ok(); word += kOpWords) {
    const ScoreOp op = {int(word[0]),
                        ValueType(word[1]),
                        {uint32_t(word[2]), uint32_t(word[3]), uint32_t(word[4])}};
    call.require(uint64_t(word[0]) < std::size(kOpSignatures) &&
                     uint64_t(word[1]) < uint64_t(ValueType::kCount) && is_well_typed(op, function),
                 "operation ", function.ops.size(), " of score_function is unknown or ill-formed");
    function.ops.push_back(op);
  }
  call.require(count_of(function, ScoreOp::kLogit) == 1, "score_function must have one logit");
  problem->options.function = &function;
}

void require_dscore(Call& call) {
  call.require(!call.score_function || count_of(*call.score_function, ScoreOp::kDscore) == 1,
               "score_function must have one dscore");
}

void decode_table_gradients(Call& call, const Axes& axes, BackwardProblem* problem) {
  if (!call.score_function || !call.ok()) return;
  ScoreFunction& function = *call.score_function;
  require_dscore(call);
  call.require(!problem->slope_terms, "slope_terms cannot go with a score_function");
  problem->has_nonlinear_function = function.is_nonlinear();

  const bool is_in_bins = problem->forward.reproducible;
  const int64_t sum_words = is_in_bins ? 2 * TableGradient::kBins : 1;
  for (uint32_t table = 0; table < function.axes.size(); ++table) {
    const auto is_own = [&](const ScoreOp& op) {
      return op.adds_to_a_table() && function.ops[op.arguments[0]].arguments[0] == table;
    };
    if (std::none_of(function.ops.begin(), function.ops.end(), is_own)) continue;
    const PairShape& values = function.tables.tables[table].shape;
    const Buffer sums = call.next_result("table_gradient");
    const int64_t copies = max<int64_t>(sums.size(-2) / values.rows, 1);
    call.require_layout(
        sums, is_in_bins ? ffi::U32 : ffi::F32,
        joined(sums.leading_axes(2), {copies * values.rows, values.columns * sum_words}));
    call.require_alignment(sums);
    call.require(element_count(sums.shape) / sum_words <= INT_MAX, "table_gradient is too large");
    if (!call.ok()) return;
    TableGradient& gradient = function.tables.gradients[table];
    gradient = {sums.data, decode_pair_shape(call, axes, sums), FastDivmod(copies)};
    gradient.shape.columns = values.columns;
    function.gradient_regions.push_back({sums.data, element_count(sums.shape) * sizeof(uint32_t)});
  }
}

}  // namespace fmha
