// A user's score function. It comes last, and only kernels that are compiled at run time have it.
//
// runtime/score_function.cc writes `Config::Function` from the call's list of operations:
//
//   Reads                                 A `Reads` of each load and gather.
//   kIsNonlinear, kIsReproducible
//   logit(score, pair)
//   differentiate(score, pair, gradient)  Gives the score's gradient, and adds to the tables'.
#pragma once

#include "core/dispatch/features.h"
#include "kernels/common/score_mod/function_ops.cuh"
#include "kernels/common/score_mod/function_tables.cuh"
#include "kernels/common/score_mod/hooks.cuh"

namespace fmha {

// A family's `Config`, for a kernel with `UserFunction`.
template <class Base, class UserFunction>
struct WithFunction : Base {
  using Function = UserFunction;
  using Params = WithTables<typename Base::Params>;
  static constexpr bool kHasNonlinearFunction = Function::kIsNonlinear;

  static FMHA_HOST_DEVICE constexpr bool always_has(Features features) {
    return (features & kScoreFunction) || Base::always_has(features);
  }
  static FMHA_HOST_DEVICE constexpr bool may_have(Features features) {
    return (features & kScoreFunction) || Base::may_have(features);
  }
  static FMHA_HOST_DEVICE bool has(const ScoreOptions& options, Features features) {
    return (features & kScoreFunction) || Base::has(options, features);
  }

  // Both lie in the kernel's parameters, so this is a constant address.
  static FMHA_DEVICE const ScoreTables& tables(const ScoreOptions& options) {
    const auto* const params = reinterpret_cast<const Params*>(&options);
    const auto* const bytes = reinterpret_cast<const char*>(&options);
    const auto offset = reinterpret_cast<const char*>(&options_in(params->problem)) - bytes;
    return reinterpret_cast<const Params*>(bytes - offset)->tables;
  }

 private:
  static FMHA_DEVICE const ScoreOptions& options_in(const ForwardProblem& problem) {
    return problem.options;
  }
  static FMHA_DEVICE const ScoreOptions& options_in(const BackwardProblem& problem) {
    return problem.forward.options;
  }
};

namespace score_mod {

// One operation that reads a table. A gather has no constant row. Registers allow only one read
// that varies along a fragment's columns to load `kIsEarly`, under the QK GEMM.
template <int kOp, int kTableIndex, TableAxis kTableAxis, int kTableRow, bool kLoadsEarly,
          bool kNeedsGradient>
struct Read {
  static constexpr int kTable = kTableIndex, kRow = kTableRow < 0 ? 0 : kTableRow;
  static constexpr TableAxis kAxis = kTableAxis;
  static constexpr bool kIsGather = kTableRow < 0, kIsEarly = kLoadsEarly;
  static constexpr bool kHasGradient = kNeedsGradient;
  // How the table's column moves with the query, and with the key.
  static constexpr int kQueryStep = kAxis == TableAxis::kQuery || kAxis == TableAxis::kDistance;
  static constexpr int kKeyStep = kAxis == TableAxis::kDistance ? -1 : kAxis == TableAxis::kKey;

  // `distance` counts from the table's first.
  static FMHA_DEVICE int column_at(int token, int key, int distance) {
    return kAxis == TableAxis::kDistance ? ScoreTable::kMargin + distance
                                         : kQueryStep * token + kKeyStep * key;
  }
};

template <class... Each>
struct Reads {};

// A lane's part of one read, in a pass whose fragments have `kColumns`.
template <class Each, int kColumns, bool kKeysAreRows, bool kIsPacked>
struct LaneRead {
  static constexpr int kRowStep = kKeysAreRows ? Each::kKeyStep : Each::kQueryStep;
  static constexpr int kColumnStep = kKeysAreRows ? Each::kQueryStep : Each::kKeyStep;
  // A forward tile may start before the first query, and a table of queries has no margin there.
  static constexpr bool kHasOwnRows =
      kIsPacked || (!kKeysAreRows && Each::kAxis == TableAxis::kQuery);
  using Layout = TableLayout<kColumns, kRowStep, kColumnStep, kHasOwnRows>;

  int starts[kLaneRows];
  uint32_t values[Layout::kCount];
  int sums_start;
  float terms[Layout::kCount];

  // `first_column` is the fragment's, if `starts` do not include it.
  template <bool kIsEarly>
  FMHA_DEVICE void load(const ScoreTable& table, int first_column = 0) {
    if constexpr (!Each::kIsGather) {
#pragma unroll
      for (int index = 0; index < Layout::kCount; ++index) {
        const int start = Layout::start_of(starts, index) + kColumnStep * first_column;
        values[index] = load_entry<kIsEarly>(table.values + start + Layout::offset_of(index));
      }
    }
  }
};

// All reads of a function, which also stands for one pair in its expressions.
template <class Config, int kColumns, bool kKeysAreRows, bool kIsPacked,
          class List = typename Config::Function::Reads>
struct LaneReads;

template <class Config, int kColumns, bool kKeysAreRows, bool kIsPacked, class... All>
struct LaneReads<Config, kColumns, kKeysAreRows, kIsPacked, Reads<All...>>
    : LaneRead<All, kColumns, kKeysAreRows, kIsPacked>... {
  template <class Each>
  using Own = LaneRead<Each, kColumns, kKeysAreRows, kIsPacked>;

  // Calls `visit(read, lane's part)`.
  template <class Visit>
  FMHA_DEVICE void for_each(Visit visit) {
    (visit(All{}, static_cast<Own<All>&>(*this)), ...);
  }

  struct Pair {
    LaneReads& reads;
    const ScoreTables& tables;
    int row, slot, first_column;

    template <class T, class Each>
    FMHA_DEVICE T load() const {
      return op::from_bits<T>(own<Each>().values[index<Each>()]);
    }

    template <class T, class Each>
    FMHA_DEVICE T gather(int table_row) const {
      const int start = Own<Each>::Layout::start_of(own<Each>().starts, index<Each>()) +
                        Own<Each>::kColumnStep * first_column;
      return op::from_bits<T>(
          load_entry<false>(tables.tables[Each::kTable].values + start + offset<Each>(table_row)));
    }

    template <class Each>
    FMHA_DEVICE void add_gradient(float term) const {
      own<Each>().terms[index<Each>()] += term;
    }

    template <class Each>
    FMHA_DEVICE void add_gradient(float term, int table_row) const {
      add_to_gradient<Config::Function::kIsReproducible>(
          true, tables.gradients[Each::kTable].sums,
          own<Each>().sums_start + offset<Each>(table_row), term);
    }

   private:
    template <class Each>
    FMHA_DEVICE Own<Each>& own() const {
      return reads;
    }
    template <class Each>
    FMHA_DEVICE int index() const {
      return Own<Each>::Layout::index_of(row, slot);
    }
    template <class Each>
    FMHA_DEVICE int offset(int table_row) const {
      const PairShape& shape = tables.tables[Each::kTable].shape;
      const int columns = Each::kAxis == TableAxis::kNone ? 1 : shape.columns;
      return clamp(table_row, 0, shape.rows - 1) * columns +
             Own<Each>::Layout::offset_of(index<Each>());
    }
  };

  // Calls `change(value, pair)` for each of the lane's pairs.
  template <class Change>
  FMHA_DEVICE void change(const ScoreTables& tables, Fragment<kColumns>& fragment, int first_column,
                          Change change) {
#pragma unroll
    for (int index = 0; index < kLaneRows * Fragment<kColumns>::kSlots; ++index) {
      const int row = index / 2 % 2, slot = index / 4 * 2 + index % 2;
      float& value = fragment.at(row, slot);
      value = change(value, Pair{*this, tables, row, slot, first_column});
    }
  }

  FMHA_DEVICE void find_logits(const ScoreOptions& options, Fragment<kColumns>& scores,
                               float factor, int first_column) {
    change(Config::tables(options), scores, first_column,
           [&](float score, const Pair& pair) FMHA_INLINE {
             const float logit = Config::Function::logit(op::Product{score, factor}, pair);
             // What a bias hides stays hidden.
             return Config::may_have(kBias) && score * factor == -INFINITY ? -INFINITY : logit;
           });
  }
};

// A place in a table or its gradient. Tables have fewer than 2^31 entries.
FMHA_DEVICE int place_in(const PairShape& shape, int key_head, int head_in_group, int row,
                         int column) {
  const int head =
      shape.key_heads.at(key_head) * shape.group_heads + min(head_in_group, shape.group_heads - 1);
  return (head * shape.rows + row) * shape.columns + column;
}

template <class Config>
class FunctionForward : public ForwardHooks {
 public:
  using Scores = Fragment<Config::kBlockN>;

  template <class Tile>
  FMHA_DEVICE void look_up(const LaneRows<Tile>& rows) {
    const ForwardProblem& problem = rows.problem;
    const Tile& tile = rows.tile;
    const int key = tile.first_key + column_of_slot(0, quad_lane());
    // In a paged call, distances are from positions, which start at most all queries before 0.
    const int to_distance = problem.is_paged() ? problem.queries + tile.visibility.key_length -
                                                     tile.first_query - tile.queries
                                               : 0;
    reads_.for_each([&](auto read, auto& own) FMHA_INLINE {
      const ScoreTable& table = Config::tables(problem.options).tables[read.kTable];
#pragma unroll
      for (int row = 0; row < 1 + own.kHasOwnRows; ++row) {
        // Rows that share an address keep their distance, and those that do not exist have the
        // margin.
        const int token =
            tile.first_query +
            (own.kHasOwnRows ? clamp(rows.token_of(row), 0, tile.queries - 1) : rows.token_of(row));
        const int distance = token + to_distance + problem.keys - key;
        own.starts[row] = place_in(table.shape, tile.batch_key_head(problem),
                                   tile.head_in_group(problem, rows.at(row)), read.kRow,
                                   read.column_at(token, key, distance));
      }
      if constexpr (read.kKeyStep == 0) own.template load<true>(table);
    });
  }

  FMHA_DEVICE void load(const ScoreOptions& options, int first_key, bool) {
    load_columns<true>(options, first_key);
  }

  FMHA_DEVICE void apply(const ScoreOptions& options, Scores& scores, float factor, int first_key) {
    load_columns<false>(options, first_key);
    // A score that is not finite must not keep the function from hiding its pair.
    uint32_t were_cleared[kLaneRows] = {};
    const bool is_retry = __builtin_expect(Config::is_retry(options), false);
    if (is_retry) clear_non_finite(scores, factor, were_cleared);
    reads_.find_logits(options, scores, factor, first_key);
    if (is_retry) restore_nan(scores, were_cleared);
  }

 private:
  template <bool kIsEarly>
  FMHA_DEVICE void load_columns(const ScoreOptions& options, int first_key) {
    reads_.for_each([&](auto read, auto& own) FMHA_INLINE {
      if constexpr (read.kKeyStep != 0 && (read.kIsEarly && !Config::kPacksGqa) == kIsEarly)
        own.template load<kIsEarly>(Config::tables(options).tables[read.kTable], first_key);
    });
  }

  static FMHA_DEVICE void clear_non_finite(Scores& scores, float factor,
                                           uint32_t (&bits)[kLaneRows]) {
    static_assert(Scores::kSlots <= 32);
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index) {
      float& score = scores.at(index % 2, index / 2);
      // With a bias, `saturate_scores` has come first, and -inf hides.
      const bool is_bad = Config::may_have(kBias) ? !(score * factor < 0x1p100f) : !isfinite(score);
      bits[index % 2] |= is_bad << index / 2;
      score = is_bad ? 0.f : score;
    }
  }

  static FMHA_DEVICE void restore_nan(Scores& logits, const uint32_t (&bits)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index) {
      float& logit = logits.at(index % 2, index / 2);
      if (bits[index % 2] >> index / 2 & 1 && logit != -INFINITY) logit = NAN;
    }
  }

  LaneReads<Config, Config::kBlockN, false, Config::kPacksGqa> reads_;
};

template <class Config>
class FunctionBackward : public BackwardHooks {
 public:
  using Scores = Fragment<Config::kBlockM>;

  template <class Step>
  FMHA_DEVICE void load(const Step& step) {
    reads_.for_each([&](auto read, auto& own) FMHA_INLINE {
      locate(step, read, own);
      if constexpr (is_early(read)) own.template load<true>(table_of(step, read));
    });
  }

  template <class Step>
  FMHA_DEVICE void apply(const Step& step, Scores& scores, float factor) {
    reads_.for_each([&](auto read, auto& own) FMHA_INLINE {
      if constexpr (!is_early(read)) own.template load<false>(table_of(step, read));
    });
    if constexpr (Function::kIsNonlinear) scores_ = scores, factor_ = factor;
    reads_.find_logits(step.options(), scores, factor, 0);
  }

  // It reads the tables again, where it needs them, so that they hold no registers in between.
  template <class Step>
  FMHA_DEVICE void differentiate(const Step& step, Scores& gradients) {
    const ScoreTables& tables = Config::tables(step.options());
    Reads reads;
    reads.for_each([&](auto read, auto& own) FMHA_INLINE {
      const int column = locate(step, read, own);
      own.template load<false>(table_of(step, read));
      if constexpr (read.kHasGradient) {
        const TableGradient& gradient = tables.gradients[read.kTable];
        const int copy = gradient.copies.divmod(step.first_key() / kWarpRows).remainder;
        own.sums_start = place_in(gradient.shape, key_head_of(step), step.head_in_group(),
                                  copy * table_of(step, read).shape.rows + read.kRow, column);
#pragma unroll
        for (float& term : own.terms) term = -0.f;  // Adding to this costs nothing.
      }
    });
    reads.change(
        tables, gradients, 0, [&](float gradient, const typename Reads::Pair& pair) FMHA_INLINE {
          const float score = Function::kIsNonlinear ? scores_.at(pair.row, pair.slot) : 0.f;
          return Function::differentiate(op::Product{score, factor_}, pair, gradient);
        });
    reads.for_each([&](auto read, auto& own) FMHA_INLINE {
      if constexpr (read.kHasGradient && !read.kIsGather) {
        sum_over_lanes<read.kAxis>(own.terms, [&](bool condition, int offset,
                                                  float sum) FMHA_INLINE {
          add_to_gradient<Function::kIsReproducible>(condition, tables.gradients[read.kTable].sums,
                                                     int64_t{own.sums_start} + offset, sum);
        });
      }
    });
  }

 private:
  using Function = typename Config::Function;
  using Reads = LaneReads<Config, Config::kBlockM, true, false>;

  template <class Each>
  static FMHA_HOST_DEVICE constexpr bool is_early(Each) {
    return Each::kIsEarly || Each::kQueryStep == 0;
  }

  template <class Step, class Each>
  static FMHA_DEVICE const ScoreTable& table_of(const Step& step, Each) {
    return Config::tables(step.options()).tables[Each::kTable];
  }

  template <class Step>
  static FMHA_DEVICE int key_head_of(const Step& step) {
    return step.tile.batch * step.problem.forward.key_heads + step.tile.key_head;
  }

  // Returns the table's column for the lane's first pair.
  template <class Step, class Each, class Own>
  static FMHA_DEVICE int locate(const Step& step, Each read, Own& own) {
    const int lane = opaque(threadIdx.x) % kWarpSize;
    const int token = step.first_token() + column_of_slot(0, lane % 4);
    const int key = step.first_key() + lane / 4;
    const int column = read.column_at(token, key, token + step.problem.forward.keys - key);
    own.starts[0] = place_in(table_of(step, read).shape, key_head_of(step), step.head_in_group(),
                             Each::kRow, column);
    return column;
  }

  Reads reads_;
  Scores scores_;
  float factor_ = 1.f;
};

struct Function {
  static constexpr Feature kFeature = kScoreFunction;
  static constexpr bool kSaturates = true, kStashes = false;

  static FMHA_DEVICE float factor_after(const ScoreOptions&) { return 1.f; }

  template <class Config>
  using Forward =
      std::conditional_t<Config::may_have(kFeature), FunctionForward<Config>, ForwardHooks>;
  template <class Config>
  using Backward =
      std::conditional_t<Config::may_have(kFeature), FunctionBackward<Config>, BackwardHooks>;
};

}  // namespace score_mod
}  // namespace fmha
