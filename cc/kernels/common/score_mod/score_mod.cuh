// What soft cap, bias, ALiBi and dropout do to blocks of a warp's pairs.
//
// `look_up` reads what holds for a whole tile. A kernel for one option keeps that in registers:
// while the tensor cores run, each read of shared memory takes hundreds of cycles.
#pragma once

#include "kernels/common/score_mod/bias_fragment.cuh"
#include "kernels/common/tile/forward/retry.cuh"
#include "kernels/common/tile/forward/rows.cuh"
#include "kernels/common/tile/pair_bits.cuh"

namespace fmha {

// The cap's own factor is left for later.
template <int kKeys>
FMHA_DEVICE void cap_scores(Fragment<kKeys>& scores, float scale_over_cap) {
#pragma unroll
  for (float& score : scores.values) score = fast_tanh(score * scale_over_cap);
}

// `BiasSource` is a `BiasFragment`, or works like one.
template <int kKeys, Scores kKernel, class BiasSource>
class ScoreChanges {
 public:
  FMHA_DEVICE explicit ScoreChanges(const ScoreOptions& options, const BiasSource& bias = {})
      : options_(options), bias_(bias) {}

  template <class Tile>
  FMHA_DEVICE void look_up(const LaneRows<Tile>& rows, float scale) {
    factor_ = has(Scores::kSoftCap) ? __fdividef(scale, options_.soft_cap) : scale;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) bias_rows_[row] = slopes_[row] = positions_[row] = 0;
    if (has(Scores::kBias)) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        bias_rows_[row] = rows.tile.first_bias + rows.offset_in(options_.bias.shape, row);
      }
    }
    if (has(Scores::kSlopes)) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        slopes_[row] = options_.slopes[rows.batch_head(row)];
        positions_[row] =
            rows.info_of(row).position - rows.tile.first_key - column_of_slot(0, quad_lane());
      }
    }
  }

  // This needs no scores, so it can run under their product.
  template <class... More>
  FMHA_DEVICE void load_bias(int first_key, More... more) {
    if constexpr (kKernel == Scores::kGeneral) bias_ = {};
    if (has(Scores::kBias)) bias_.load(options_.bias, bias_rows_, first_key, more...);
  }

  FMHA_DEVICE void apply(Fragment<kKeys>& scores, int first_key, bool is_retry) {
    float factor = factor_;
    if (has(Scores::kSoftCap)) cap_scores(scores, factor), factor = options_.soft_cap;
    if (has(Scores::kBias)) {
      if (__builtin_expect(is_retry, false)) saturate_scores(scores, factor);
      bias_.add_to(scores, factor, options_.bias, bias_rows_, first_key);
      factor = 1.f;
    }
    if (has(Scores::kSlopes)) subtract_distances(scores, factor, first_key);
  }

  // For ALiBi alone, in place of `apply`: the `exponent` of `OnlineSoftmax::attempt`. On one side
  // of a row, distances are a line, which takes one instruction for each score and not three. A row
  // among the block's keys makes the attempt fail.
  FMHA_DEVICE auto sloped_exponents(Fragment<kKeys>& scores, int first_key) const {
    constexpr int kLastColumn = column_of_slot(Fragment<kKeys>::kSlots - 1, 0);
    float steps[kLaneRows], starts[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int to_first = positions_[row] - first_key;
      steps[row] = slopes_[row] * (to_first > 0 ? kLog2OfE : -kLog2OfE);
      starts[row] = to_first > 0 && to_first < kLastColumn ? INFINITY : -steps[row] * to_first;
    }
    return [=, &scores, factor = factor_ * kLog2OfE](int row, int slot, float shift) {
      const float of_distance = fmaf(steps[row], column_of_slot(slot, 0), starts[row] - shift);
      return fmaf(scores.at(row, slot), factor, of_distance);
    };
  }

 private:
  FMHA_DEVICE bool has(Scores option) const { return options_.has(option, kKernel); }

  FMHA_DEVICE void subtract_distances(Fragment<kKeys>& scores, float factor, int first_key) const {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float to_first = positions_[row] - first_key;
#pragma unroll
      for (int slot = 0; slot < Fragment<kKeys>::kSlots; ++slot) {
        float& score = scores.at(row, slot);
        score = fmaf(-slopes_[row], fabsf(to_first - column_of_slot(slot, 0)), score * factor);
      }
    }
  }

  const ScoreOptions& options_;
  float factor_;  // For the raw scores.
  int64_t bias_rows_[kLaneRows];
  float slopes_[kLaneRows];
  int positions_[kLaneRows];  // From the lane's first column.
  BiasSource bias_;
};

// Only for calls that have dropout.
template <int kKeys>
class ForwardDropout {
 public:
  template <class Tile>
  FMHA_DEVICE void look_up(const LaneRows<Tile>& rows) {
#pragma unroll
    for (int share = 0; share < Bits::kRowShares; ++share) {
      const int row = Bits::row_of_share(share);
      const RowInfo& info = rows.info_of(row);
      const HeadSeed seed = rows.problem.options.dropout.seeds[rows.batch_head(row)];
      rows_[share] = {info.index, seed.in_stream(info.stream)};
    }
  }

  FMHA_DEVICE void draw(const Dropout& dropout, uint32_t first_key) {
    const uint32_t group = (first_key + 32 * Bits::word_of_share()) / Dropout::kGroupKeys;
#pragma unroll
    for (int share = 0; share < Bits::kRowShares; ++share) {
      kept_.words[share] = dropout.kept({group, rows_[share]}, {group + 1, rows_[share]});
    }
  }

  template <class Element>
  FMHA_DEVICE void drop(PackedFragment<Element, kKeys>& probs) const {
    Bits::of_rows(kept_).clear_others(probs);
  }

  // All three, for kernels that keep nothing between blocks.
  template <class Tile, class Probs>
  static FMHA_DEVICE void drop_if_asked(const LaneRows<Tile>& rows, int first_key, Probs& probs) {
    if (!rows.problem.options.has(Scores::kDropout)) return;
    ForwardDropout dropper;
    dropper.look_up(rows);
    dropper.draw(rows.problem.options.dropout, first_key);
    dropper.drop(probs);
  }

 private:
  using Bits = PairBits<kKeys>;

  Dropout::Row rows_[Bits::kRowShares];
  typename Bits::RowShares kept_;
};

}  // namespace fmha
