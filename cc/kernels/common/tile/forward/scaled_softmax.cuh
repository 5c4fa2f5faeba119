// The online softmax from a warp's S to P, where rows and keys may have FP8 or INT8 scales.
//
// With such scales, the row max is kept as a logit, so that they may have any sign. An interior
// block without score mods applies them in the exponent's own multiplication, and any other pays
// for one more. Without them, logits are rounded just as the backward pass rounds them.
#pragma once

#include "kernels/common/score_mod/dropout.cuh"
#include "kernels/common/score_mod/score_mod.cuh"
#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/masks.cuh"

namespace fmha {

template <class Config, class Cell = float>
class ScaledSoftmax {
 public:
  using Tile = typename Config::Tile;
  static constexpr int kKeys = Config::kBlockN;
  static constexpr bool kHasScales = Config::always_has(k8BitKv);

  // One block of a warp's 16 rows.
  struct Place : LaneRows<Tile> {
    int block;
    Range interior;

    FMHA_DEVICE int first_key() const { return this->tile.blocks.first_key_of(block, kKeys); }

    FMHA_DEVICE float scale_of(const BlockScales& scales, int key) const {
      const Tile& tile = this->tile;
      if constexpr (Config::may_have(kPoolScales)) {
        const ForwardProblem& problem = this->problem;
        const auto& pools =
            &scales == &problem.key_scales ? problem.key_batch : problem.value_batch;
        if (scales.is_by_row)
          return problem.scale_in_pool(scales, pools, tile.sequence, tile.place.key_head, key);
      }
      return scales.at(tile.place.batch, tile.first_key + key, tile.place.key_head);
    }
  };

  // Which blocks of a run may use the stale row max, and with what factors.
  struct FastPath {
    Range blocks;
    float scale;      // The tile's. With `kHasScales` it is among the rows' factors.
    int first_key;    // Within the batch element.
    int first_scale;  // The key head's, or -1 unless it is needed for each block.

    FMHA_DEVICE float factor_at(const ForwardProblem& problem, int block) const {
      if (!kHasScales) return scale;
      if (first_scale < 0) return 1.f;
      const BlockScales& scales = problem.key_scales;
      return scales.values[first_scale + scales.block_of(first_key + block * kKeys) * scales.heads];
    }
  };

  FMHA_DEVICE void use_cells(Cell kept_max, Cell rounded_sum) {
    softmax_.use_cells(kept_max, rounded_sum);
  }

  FMHA_DEVICE void start_tile(const Place& at) {
    clear(at);
    if constexpr (kHasScales) read_scales(at);
  }

  // The same in two steps, between which the loads have time to arrive. It takes more registers.

  struct TileScales {
    float of_keys, of_rows[kLaneRows], of_values;
  };

  static FMHA_DEVICE TileScales load_scales(const Place& at) {
    const ForwardProblem& problem = at.problem;
    const int batch = at.tile.place.batch;
    const auto of_row = [&](int row) {
      const int head = at.batch_head(row) - batch * problem.query_heads;
      return problem.query_scales.at(batch, at.tile.first_query + at.token_of(row), head);
    };
    return {problem.key_scales.has_blocks() ? 1.f : at.scale_of(problem.key_scales, 0),
            {of_row(0), of_row(1)},
            problem.value_scales.has_blocks() ? 0.f : at.scale_of(problem.value_scales, 0)};
  }

  FMHA_DEVICE void start_tile(const Place& at, const TileScales& scales) {
    clear(at);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      factors_[row] = at.tile.scale * scales.of_keys * scales.of_rows[row];
    units_ = {{scales.of_values, scales.of_values}};
  }

  static FMHA_DEVICE FastPath fast_path(const Place& at) {
    const ForwardProblem& problem = at.problem;
    const Tile& tile = at.tile;
    bool is_open = !Config::has(problem.options, kScoreMods | kDropout);
    if constexpr (Config::may_have(kPagedKv) && !kHasSlack) is_open &= problem.row_max_slack == 0.f;
    const int first_key = tile.first_key + tile.blocks.first_key;
    const BlockScales& scales = problem.key_scales;
    if constexpr (kHasScales) {
      const bool are_whole = (scales.block_tokens.value() | first_key) % kKeys == 0;
      is_open &= !problem.value_scales.has_blocks() && (!scales.has_blocks() || are_whole);
    }
    // Scales for whole blocks are few enough to count in 32 bits.
    const int first_scale =
        is_open && scales.has_blocks()
            ? tile.place.batch * scales.blocks * scales.heads + tile.place.key_head
            : -1;
    return {is_open ? at.interior : Range{}, tile.scale, first_key, first_scale};
  }

  // Whether a block, which is on the fast path if `is_open`, is worth an attempt.
  FMHA_DEVICE bool may_try(bool is_open) const {
    return !any_lane(!is_open || softmax_.lacks_row_max());
  }

  template <int kCount>
  static FMHA_DEVICE bool may_try(const ScaledSoftmax (&softmaxes)[kCount], bool is_open) {
    bool fails = !is_open;
#pragma unroll
    for (const ScaledSoftmax& softmax : softmaxes) fails |= softmax.softmax_.lacks_row_max();
    return !any_lane(fails);
  }

  // Computes a fast-path block's P against the stale row max, with its `factor`. If that fails,
  // only `probs` has changed, and the block needs `find_logits` and `online_softmax`.
  template <class Probs>
  FMHA_DEVICE bool try_fast_path(float factor, Fragment<kKeys>& scores, Probs& probs) {
    const auto result = attempt(factor, scores, probs);
    if (__builtin_expect(any_lane(result.fails), false)) return false;
    softmax_.accept(result);
    return true;
  }

  // The same for several wg_tiles, all or none.
  template <int kCount, class Probs>
  static FMHA_DEVICE bool try_fast_path(ScaledSoftmax (&softmaxes)[kCount], float factor,
                                        Fragment<kKeys> (&scores)[kCount], Probs (&probs)[kCount]) {
    typename Softmax::Attempt attempts[kCount];
    bool fails = false;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      attempts[index] = softmaxes[index].attempt(factor, scores[index], probs[index]);
      fails |= attempts[index].fails;
    }
    if (any_lane(fails)) return false;
#pragma unroll
    for (int index = 0; index < kCount; ++index) softmaxes[index].softmax_.accept(attempts[index]);
    return true;
  }

  // The steps of `try_fast_path` with scales, for a caller that takes the vote.

  FMHA_DEVICE RowFactors to_exponents(float factor) const {
    return {{factors_[0] * kLog2OfE * factor, factors_[1] * kLog2OfE * factor}};
  }

  FMHA_DEVICE auto attempt(RowFactors to_exponents, Fragment<kKeys>& scores,
                           Fp8Fragment<kKeys>& probs) const {
    const auto exponent = [&](int row, int slot, float shift) {
      return fmaf(scores.at(row, slot), to_exponents.of_row[row], -shift);
    };
    return softmax_.attempt(exponent, probs);
  }

  template <class Attempt>
  FMHA_DEVICE void accept(const Attempt& attempt) {
    softmax_.accept(attempt);
  }

  // For a caller that makes a fast-path block's P with `linear_exp2`.

  // Whether the row sums are so large that it drops no more of them than rounding to e4m3 might,
  // and the factors small enough. All lanes call this.
  FMHA_DEVICE bool suits_linear_exp2(RowFactors to_exponents, float max_factor) const {
    const float factor = fmaxf(fabsf(to_exponents.of_row[0]), fabsf(to_exponents.of_row[1]));
    return !any_lane(softmax_.may_sum_to_less_than(16) | (factor > max_factor));
  }

  FMHA_DEVICE const auto& shifts() const { return softmax_.shifts(); }

  // Every lane of a quad gives the whole sums.
  FMHA_DEVICE void add_row_sums(float first, float second) {
    softmax_.add_to_sum(0, first / 4), softmax_.add_to_sum(1, second / 4);
  }

  // S becomes masked logits, in place, but for the softmax's scale. With `kAvoidsLoads` it uses the
  // fast path's `factor` for the keys' scales, and positions for the row table, where they serve.
  template <bool kAvoidsLoads = false>
  FMHA_DEVICE void find_logits(const Place& at, Fragment<kKeys>& scores, float factor = 1.f) const {
    const ScoreOptions& options = at.problem.options;
    const float scale = kHasScales ? 1.f : at.tile.scale;
    if constexpr (kHasScales) {
      if constexpr (kAvoidsLoads) {
        scores.scale_rows({factors_[0] * factor, factors_[1] * factor});
      } else {
        scores.scale_rows(factors_);
      }
      if (at.problem.key_scales.has_blocks() &&
          (!kAvoidsLoads || any_lane(fast_path(at).first_scale < 0))) {
        KeyScales(at, at.problem.key_scales).apply(scores, [](float score, float scale) {
          return score * scale;
        });
      }
    } else if (!Config::has(options, kScoreMods)) {
      scores.scale_rows({sign_of_scale(scale), sign_of_scale(scale)});
    }
    if constexpr (Config::may_have(kScoreMods)) {
      if (Config::has(options, kScoreMods)) {
        ScoreMod::Forward<Config> score_mod;
        score_mod.look_up(at, scale);
        score_mod.load(options, at.first_key());
        score_mod.apply(options, scores, at.first_key());
      }
    }
    if (any_lane(at.interior.contains(at.block))) return;
    if constexpr (kAvoidsLoads) {
      const auto keys_of = [&](int row) { return at.tile.visibility.keys_of(at.token_of(row)); };
      const RowKeys keys =
          options.has_row_masks ? keys_in_table(at) : RowKeys{{keys_of(0), keys_of(1)}};
      mask_by_table(at, keys, at.first_key(), scores);
    } else {
      mask_block<Config>(at, at.first_key(), scores);
    }
  }

  // Logits become P, and `out` is rescaled to match.
  template <class Accumulator, class Probs>
  FMHA_DEVICE void online_softmax(const Place& at, Fragment<kKeys>& scores, Accumulator& out,
                                  Probs& probs) {
    softmax_.set_scale(softmax_scale(at.problem, at.tile));  // So that it holds no register.
    if constexpr (kHasSlack) softmax_.allow_slack(at.problem.row_max_slack);
    if constexpr (kHasScales) {
      RowFactors rescale;
      softmax_.update(scores, rescale);
      if (at.problem.value_scales.has_blocks()) apply_value_scales(at, scores, rescale);
      probs.round_from(scores);
      out.scale_rows(rescale.of_row);
    } else {
      softmax_.update(scores, out);
      probs.round_from(scores);
      softmax_.add_rounded(probs);
    }
    if constexpr (Config::may_have(kDropout)) {
      if (Config::has(at.problem.options, kDropout))
        ForwardDropout<kKeys>::draw_and_drop(at, at.first_key(), probs);
    }
  }

  FMHA_DEVICE RowSummary summarize(const ForwardProblem& problem, const Tile& tile) const {
    RowSummary summary = softmax_.summarize(softmax_scale(problem, tile));
    if constexpr (Config::may_have(kDropout)) summary.scale_output(problem.options.dropout.factor);
    if constexpr (kHasScales) summary.scale_output(of_kept_row(units_.of_row));
    return summary;
  }

 private:
  // With scales the two paths round differently, and two wg_tiles lack the registers. Rows that
  // must owe no bit to each other then do without the fast path.
  static constexpr bool kHasSlack =
      Config::may_have(kPagedKv) && !kHasScales && Config::kWgTiles == 1;
  static constexpr RoundedSums kRoundedSums =
      Config::kKeepsResiduals ? RoundedSums::kByLanes : RoundedSums::kNone;
  using Softmax = OnlineSoftmax<typename Config::Prob, true, kRoundedSums, Cell>;

  // One for each of a block's keys, spread over the lanes. Those of dead keys are zero.
  class KeyScales {
   public:
    FMHA_DEVICE KeyScales(const Place& at, const BlockScales& scales) {
#pragma unroll
      for (int index = 0; index < kKeys / kWarpSize; ++index) {
        const int key = at.first_key() + index * kWarpSize + lane_index();
        own_[index] = at.tile.live_keys.contains(key) ? at.scale_of(scales, key) : 0.f;
      }
      __syncwarp();
    }

    // `change` gives a score from the old one and its key's scale.
    template <class Change>
    FMHA_DEVICE void apply(Fragment<kKeys>& scores, Change change) const {
      const int own_lane = opaque(quad_lane());
#pragma unroll
      for (int slot = 0; slot < Fragment<kKeys>::kSlots; ++slot) {
        const float scale =
            __shfl_sync(kAllLanes, own_[slot / 8], column_of_slot(slot % 8, own_lane));
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row)
          scores.at(row, slot) = change(scores.at(row, slot), scale);
      }
    }

   private:
    float own_[kKeys / kWarpSize];
  };

  template <class Probs>
  FMHA_DEVICE auto attempt(float factor, Fragment<kKeys>& scores, Probs& probs) const {
    const auto exponent = [&](int row, int slot, float shift) {
      const float to_exponent = (kHasScales ? factors_[row] : 1.f) * kLog2OfE * factor;
      return fmaf(scores.at(row, slot), to_exponent, -shift);
    };
    return softmax_.attempt(exponent, probs);
  }

  static FMHA_DEVICE float softmax_scale(const ForwardProblem& problem, const Tile& tile) {
    const float scale = kHasScales ? 1.f : positive_scale(tile.scale);
    return ScoreMod::factor_after<Config>(problem.options, scale);
  }

  FMHA_DEVICE void clear(const Place& at) {
    // Each is the form in which ptxas fits those kernels without a spill.
    constexpr bool kReadsOne = Softmax::kGain > 0 && !Config::kKeepsResiduals;
    softmax_.reset(kReadsOne ? at.is_live(kept_row()) : kept_row() ? at.is_live(1) : at.is_live(0));
    softmax_.clear();
    if constexpr (Config::kKeepsResiduals) softmax_.follow(at.problem.max_logits);
  }

  FMHA_DEVICE void read_scales(const Place& at) {
    const ForwardProblem& problem = at.problem;
    const int batch = at.tile.place.batch;
    const float of_keys =
        problem.key_scales.has_blocks() ? 1.f : at.scale_of(problem.key_scales, 0);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int head = at.batch_head(row) - batch * problem.query_heads;
      factors_[row] = at.tile.scale * of_keys *
                      problem.query_scales.at(batch, at.tile.first_query + at.token_of(row), head);
    }
    const float unit =
        problem.value_scales.has_blocks() ? 0.f : at.scale_of(problem.value_scales, 0);
    units_ = {{unit, unit}};
  }

  // Folds V's scales into P, in units that keep each row's largest so far in range.
  FMHA_DEVICE void apply_value_scales(const Place& at, Fragment<kKeys>& probs,
                                      RowFactors& rescale) {
    constexpr float kMinUnit = 1e-30f;  // Never zero, which would stand for an empty row.
    KeyScales(at, at.problem.value_scales).apply(probs, [](float prob, float scale) {
      return prob == 0.f ? 0.f : prob * scale;
    });
    float inverses[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float largest = 0.f;
#pragma unroll
      for (int slot = 0; slot < Fragment<kKeys>::kSlots; ++slot)
        largest = fmaxf(largest, fabsf(probs.at(row, slot)));
      const float old_unit = units_.of_row[row] * rescale.of_row[row];
      units_.of_row[row] =
          fmaxf(fmaxf(old_unit, kMinUnit), quad_max(largest) * (1.f / (1 << Softmax::kGain)));
      inverses[row] = __fdividef(1.f, units_.of_row[row]);
      rescale.of_row[row] = old_unit * inverses[row];
    }
    probs.scale_rows(inverses);
  }

  Softmax softmax_;
  float factors_[kLaneRows];  // From S to a logit, but for the scales of blocks of keys.
  RowFactors units_;          // What the rows' outputs stand to be multiplied by.
};

}  // namespace fmha
