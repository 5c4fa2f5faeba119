// A user's score function. It comes last, and only kernels that are compiled at run time have it.
//
// runtime/score_function.cc writes `Config::Function` from the call's list of operations:
//
//   Reads                                   A `Reads` of each load and gather.
//   kKeepsScore, kKeepsDerivative           What the backward pass holds beside P, if anything.
//                                           Forward mode always keeps the derivative.
//   kIsReproducible
//   logit(score, pair[, derivative])        Sets the derivative by the score, if that is kept.
//   differentiate(gradient, pair[, score])  Adds to the tables' gradients. Gives the score's, or
//                                           `gradient` itself if the derivative is kept.
//   weigh(prob, pair[, score])              Adds to the tables that sum values under P.
//   kLogitsPerStep, kGradientsPerStep,      The pairs in a step of each one's loop, or 0 for all.
//   kExpectationsPerStep
#pragma once

#include "kernels/common/score_mod/function_config.cuh"
#include "kernels/common/score_mod/function_reads.cuh"
#include "kernels/common/score_mod/hooks.cuh"

namespace fmha::score_mod {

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
    find_logits(options, scores, factor, first_key);
  }

  FMHA_DEVICE void apply(const ScoreOptions& options, Scores& scores, float factor, int first_key,
                         Scores& tangents) {
    Scores derivatives = {};
    find_logits(options, scores, factor, first_key, derivatives);
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index)
      tangents.values[index] = op::chain(tangents.values[index], derivatives.values[index]);
  }

 private:
  template <class... Derivatives>
  FMHA_DEVICE void find_logits(const ScoreOptions& options, Scores& scores, float factor,
                               int first_key, Derivatives&... derivatives) {
    load_columns<false>(options, first_key);
    // A score that is not finite must not keep the function from hiding its pair.
    uint32_t were_cleared[kLaneRows] = {};
    const bool is_retry = __builtin_expect(Config::is_retry(options), false);
    if (is_retry) clear_non_finite(scores, factor, were_cleared);
    reads_.find_logits(options, scores, factor, first_key, derivatives...);
    if (is_retry) restore_nan(scores, were_cleared);
  }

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

  LaneReads<Config, Config::kBlockN, false, Config::kPacksGqa, Config::Function::kLogitsPerStep>
      reads_;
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
    if constexpr (Function::kKeepsDerivative) {
      kept_ = {};
      reads_.find_logits(step.options(), scores, factor, 0, kept_);
      // Otherwise their arithmetic would sink to their use, and its operands spill.
#pragma unroll
      for (float& derivative : kept_.values) asm volatile("" : "+f"(derivative));
    } else {
      if constexpr (Function::kKeepsScore) kept_ = scores, factor_ = factor;
      reads_.find_logits(step.options(), scores, factor, 0);
    }
  }

  template <class Step>
  FMHA_DEVICE void weigh(const Step& step, Scores& probs) {
    if constexpr (Function::Reads::kHasExpectations) {
      if (!step.problem.repeats_dlogits)
        add_to_tables<true>(step, probs, __expf(-step.problem.log_prob_gain));
    }
  }

  template <class Step>
  FMHA_DEVICE void differentiate(const Step& step, Scores& gradients) {
    add_to_tables<false>(step, gradients, step.tile.dlogits_scale);
  }

 private:
  using Function = typename Config::Function;
  template <int kPairsPerStep>
  using Reads = LaneReads<Config, Config::kBlockM, true, false, kPairsPerStep>;

  // The `weights` are P, or else the logits' gradients, which become dS. For those it reads the
  // tables again, so that they hold no registers in between.
  template <bool kAreProbs, class Step>
  FMHA_DEVICE void add_to_tables(const Step& step, Scores& weights, const float& unit) {
    const ScoreTables& tables = Config::tables(step.options());
    Reads<kAreProbs ? Function::kExpectationsPerStep : Function::kGradientsPerStep> reads;
    reads.for_each([&](auto read, auto& own) FMHA_INLINE {
      const int column = locate(step, read, own);
      if constexpr (kAreProbs && std::is_same_v<decltype(reads), decltype(reads_)>) {
        own = static_cast<decltype(own)>(reads_);
      } else {
        own.template load<false>(table_of(step, read));
      }
      if constexpr (kAreProbs ? read.kHasExpectation : read.kHasGradient) {
        const TableGradient& gradient = tables.gradients[read.kTable];
        const int copy = gradient.copies.divmod(step.first_key() / kWarpRows).remainder;
        own.sums_start = place_in(gradient.shape, key_head_of(step), step.head_in_group(),
                                  copy * table_of(step, read).shape.rows + read.kRow, column);
        own.unit = unit;
#pragma unroll
        for (float& term : own.terms) term = -0.f;  // Adding to this costs nothing.
      }
    });
    const auto add_terms = [&](float weight, const auto& pair, auto... score) FMHA_INLINE {
      if constexpr (kAreProbs) {
        return Function::weigh(weight, pair, op::Product{score, factor_}...);
      } else {
        return Function::differentiate(weight, pair, op::Product{score, factor_}...);
      }
    };
    if constexpr (Function::kKeepsScore) {
      reads.change(tables, weights, 0, add_terms, kept_);
    } else {
      reads.change(tables, weights, 0, add_terms);
    }
    if constexpr (Function::kKeepsDerivative && !kAreProbs) {
#pragma unroll
      for (int index = 0; index < kLaneRows * Scores::kSlots; ++index)
        weights.values[index] = op::chain(weights.values[index], kept_.values[index]);
    }
    reads.for_each([&](auto read, auto& own) FMHA_INLINE {
      if constexpr ((kAreProbs ? read.kHasExpectation : read.kHasGradient) && !read.kIsGather) {
        sum_over_lanes<read.kAxis>(own.terms,
                                   [&](bool condition, int offset, float sum) FMHA_INLINE {
                                     add_to_gradient<Function::kIsReproducible>(
                                         condition, tables.gradients[read.kTable].sums,
                                         int64_t{own.sums_start} + offset, sum * own.unit);
                                   });
      }
    });
  }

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

  Reads<Function::kLogitsPerStep> reads_;
  Scores kept_;
  float factor_ = 1.f;
};

struct Function {
  static constexpr Feature kFeature = kScoreFunction;
  static constexpr bool kSaturates = true, kStashes = false, kIsShift = false;

  static FMHA_DEVICE float factor_after(const ScoreOptions&) { return 1.f; }

  template <class Config>
  using Forward =
      std::conditional_t<Config::may_have(kFeature), FunctionForward<Config>, ForwardHooks>;
  template <class Config>
  using Backward =
      std::conditional_t<Config::may_have(kFeature), FunctionBackward<Config>, BackwardHooks>;
};

}  // namespace fmha::score_mod
