// A score function's loads and gathers, and the registers in which a lane keeps them.
#pragma once

#include "kernels/common/score_mod/function_ops.cuh"
#include "kernels/common/score_mod/function_tables.cuh"
#include "kernels/common/score_mod/hooks.cuh"

namespace fmha::score_mod {

// One operation that reads a table. A gather has no constant row. Registers allow only one read
// that varies along a fragment's columns to load `kIsEarly`, under the QK GEMM.
template <int kOp, int kTableIndex, TableAxis kTableAxis, int kTableRow, bool kLoadsEarly,
          bool kNeedsGradient, bool kNeedsExpectation>
struct Read {
  static constexpr int kTable = kTableIndex, kRow = kTableRow < 0 ? 0 : kTableRow;
  static constexpr TableAxis kAxis = kTableAxis;
  static constexpr bool kIsGather = kTableRow < 0, kIsEarly = kLoadsEarly;
  static constexpr bool kHasGradient = kNeedsGradient, kHasExpectation = kNeedsExpectation;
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
struct Reads {
  static constexpr bool kHasExpectations = (Each::kHasExpectation || ...);
};

// A lane's part of one read, in a pass whose fragments have `kColumns`.
template <class Each, int kColumns, bool kKeysAreRows, bool kIsPacked, bool kIsUnrolled>
struct LaneRead {
  static constexpr int kRowStep = kKeysAreRows ? Each::kKeyStep : Each::kQueryStep;
  static constexpr int kColumnStep = kKeysAreRows ? Each::kQueryStep : Each::kKeyStep;
  // A forward tile may start before the first query, and a table of queries has no margin there.
  static constexpr bool kHasOwnRows =
      kIsPacked || (!kKeysAreRows && Each::kAxis == TableAxis::kQuery);
  using Layout = TableLayout<kColumns, kRowStep, kColumnStep, kHasOwnRows>;
  // Whether `values` has it. Otherwise each pair loads its own: a loop cannot index registers.
  static constexpr bool kIsInRegisters = !Each::kIsGather && kIsUnrolled;

  int starts[kLaneRows];
  uint32_t values[Layout::kCount];
  int sums_start;
  float unit, terms[Layout::kCount];

  // `first_column` is the fragment's, if `starts` do not include it.
  template <bool kIsEarly>
  FMHA_DEVICE void load(const ScoreTable& table, int first_column = 0) {
    if constexpr (kIsInRegisters) {
#pragma unroll
      for (int index = 0; index < Layout::kCount; ++index) {
        const int start = Layout::start_of(starts, index) + kColumnStep * first_column;
        values[index] = load_entry<kIsEarly>(table.values + start + Layout::offset_of(index));
      }
    }
  }
};

// All reads of a function, which also stands for one pair in its expressions. `kPairsPerStep` is 0
// if the function is unrolled.
template <class Config, int kColumns, bool kKeysAreRows, bool kIsPacked, int kPairsPerStep,
          class List = typename Config::Function::Reads>
struct LaneReads;

template <class Config, int kColumns, bool kKeysAreRows, bool kIsPacked, int kPairsPerStep,
          class... All>
struct LaneReads<Config, kColumns, kKeysAreRows, kIsPacked, kPairsPerStep, Reads<All...>>
    : LaneRead<All, kColumns, kKeysAreRows, kIsPacked, kPairsPerStep == 0>... {
  template <class Each>
  using Own = LaneRead<Each, kColumns, kKeysAreRows, kIsPacked, kPairsPerStep == 0>;

  // Calls `visit(read, lane's part)`.
  template <class Visit>
  FMHA_DEVICE void for_each(Visit visit) {
    (visit(All{}, static_cast<Own<All>&>(*this)), ...);
  }

  struct Pair {
    LaneReads& reads;
    const ScoreTables& tables;
    int row, slot;
    int first_column, group_column;  // The fragment's, and in that the slot's group of eight.

    template <class T, class Each>
    FMHA_DEVICE T load() const {
      if constexpr (Own<Each>::kIsInRegisters) {
        return op::from_bits<T>(own<Each>().values[index<Each>()]);
      } else {
        return gather<T, Each>(0);  // `starts` include its row.
      }
    }

    template <class T, class Each>
    FMHA_DEVICE T gather(int table_row) const {
      const int start = Own<Each>::Layout::start_of(own<Each>().starts, first_index<Each>()) +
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
          own<Each>().sums_start + offset<Each>(table_row), term * own<Each>().unit);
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
    // Of the same place in the first group. In a step of four pairs or more it is a constant, and
    // so are the offsets between the step's loads.
    template <class Each>
    FMHA_DEVICE int first_index() const {
      return Own<Each>::Layout::index_of(row, slot & 1);
    }
    template <class Each>
    FMHA_DEVICE int offset(int table_row) const {
      const PairShape& shape = tables.tables[Each::kTable].shape;
      const int columns = Each::kAxis == TableAxis::kNone ? 1 : shape.columns;
      return clamp(table_row, 0, shape.rows - 1) * columns +
             Own<Each>::Layout::offset_of(first_index<Each>()) +
             Own<Each>::kColumnStep * group_column;
    }
  };

  // Calls `change(value, pair, other values...)` for each of the lane's pairs. A long function runs
  // in a loop, which rotates each step's pairs to the front of the fragments.
  template <class Change, class... Others>
  FMHA_DEVICE void change(const ScoreTables& tables, Fragment<kColumns>& fragment, int first_column,
                          Change change, Others&... others) {
#pragma unroll 1
    for (uint32_t step = 0; step < kPairs / kStep; ++step) {
#pragma unroll
      for (int index = 0; index < kStep; ++index) {
        const int pair = step * kStep + index, row = pair / 2 % 2, slot = pair / 4 * 2 + pair % 2;
        const int group_column = int(step * kStep / 4 * 8) + index / 4 * 8;
        float& value = fragment.values[index];
        value = change(value, Pair{*this, tables, row, slot, first_column, group_column},
                       others.values[index]...);
      }
      if constexpr (kStep < kPairs) (rotate(fragment), ..., rotate(others));
    }
  }

  // It fills in a fragment of `derivatives` too, if the function keeps them.
  template <class... Derivatives>
  FMHA_DEVICE void find_logits(const ScoreOptions& options, Fragment<kColumns>& scores,
                               float factor, int first_column, Derivatives&... derivatives) {
    const auto logit_of = [&](float score, const Pair& pair, auto&... derivative) FMHA_INLINE {
      const float logit = Config::Function::logit(op::Product{score, factor}, pair, derivative...);
      // What a bias hides stays hidden.
      return Config::may_have(kBias) && score * factor == -INFINITY ? -INFINITY : logit;
    };
    change(Config::tables(options), scores, first_column, logit_of, derivatives...);
  }

 private:
  static constexpr int kPairs = kLaneRows * Fragment<kColumns>::kSlots;
  static constexpr int kStep = kPairsPerStep == 0 ? kPairs : kPairsPerStep;
  static_assert(kPairs % kStep == 0);

  static FMHA_DEVICE void rotate(Fragment<kColumns>& fragment) {
    const Fragment<kColumns> before = fragment;
#pragma unroll
    for (int index = 0; index < kPairs; ++index)
      fragment.values[index] = before.values[(index + kStep) % kPairs];
  }
};

// A place in a table or its gradient. Tables have fewer than 2^31 entries.
FMHA_DEVICE int place_in(const PairShape& shape, int key_head, int head_in_group, int row,
                         int column) {
  const int head =
      shape.key_heads.at(key_head) * shape.group_heads + min(head_in_group, shape.group_heads - 1);
  return (head * shape.rows + row) * shape.columns + column;
}

}  // namespace fmha::score_mod
