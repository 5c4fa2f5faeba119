// ALiBi: logit = score * scale - slope * |query's position - key's|.
#pragma once

#include "core/dispatch/features.h"
#include "kernels/common/score_mod/hooks.cuh"

namespace fmha::score_mod {

// Its derivative by the score is one. kernels/sm80/backward/alibi_gradient.cuh computes the slopes'
// gradient.
struct Alibi {
  static constexpr Feature kFeature = kAlibi;
  static constexpr bool kSaturates = false, kStashes = false, kIsShift = true;

  static FMHA_DEVICE float factor_after(const ScoreOptions&) { return 1.f; }

  static FMHA_DEVICE float forward(float score, float factor, float slope, float distance) {
    return fmaf(-slope, distance, score * factor);
  }

  template <class Config>
  class Forward : public ForwardHooks {
   public:
    using Scores = Fragment<Config::kBlockN>;

    template <class Tile>
    FMHA_DEVICE void look_up(const LaneRows<Tile>& rows) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        slopes_[row] = rows.problem.options.slopes[rows.batch_head(row)];
        positions_[row] =
            rows.info_of(row).position - rows.tile.first_key - column_of_slot(0, quad_lane());
      }
    }

    FMHA_DEVICE void apply(const ScoreOptions&, Scores& scores, float factor, int first_key) const {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float to_first = positions_[row] - first_key;
#pragma unroll
        for (int slot = 0; slot < Scores::kSlots; ++slot) {
          float& score = scores.at(row, slot);
          score = forward(score, factor, slopes_[row], fabsf(to_first - column_of_slot(slot, 0)));
        }
      }
    }

    // For ALiBi alone, in place of `apply`: the `exponent` of `OnlineSoftmax::attempt`. On one side
    // of a row, distances are a line, which takes one instruction for each score and not three. A
    // row among the block's keys makes the attempt fail.
    FMHA_DEVICE auto exponents(Scores& scores, float scale, int first_key) const {
      constexpr int kLastColumn = column_of_slot(Scores::kSlots - 1, 0);
      float steps[kLaneRows], starts[kLaneRows];
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const int to_first = positions_[row] - first_key;
        steps[row] = slopes_[row] * (to_first > 0 ? kLog2OfE : -kLog2OfE);
        starts[row] = to_first > 0 && to_first < kLastColumn ? INFINITY : -steps[row] * to_first;
      }
      return [=, &scores, factor = scale * kLog2OfE](int row, int slot, float shift) {
        const float of_distance = fmaf(steps[row], column_of_slot(slot, 0), starts[row] - shift);
        return fmaf(scores.at(row, slot), factor, of_distance);
      };
    }

   private:
    float slopes_[kLaneRows] = {};
    int positions_[kLaneRows] = {};  // From the lane's first column.
  };

  template <class Config>
  struct Backward : BackwardHooks {
    template <class Step>
    FMHA_DEVICE void apply(const Step& step, Fragment<Config::kBlockM>& scores,
                           float factor) const {
      const float slope = step.buffers.stats()->slope;
      for_each_distance(step, [&](int row, int slot, float distance) {
        scores.at(row, slot) = forward(scores.at(row, slot), factor, slope, distance);
      });
    }

    template <class Step, class Visit>
    static FMHA_DEVICE void for_each_distance(const Step& step, Visit visit) {
      const float keys[kLaneRows] = {float(row_in_warp(0)), float(row_in_warp(1))};
#pragma unroll
      for (int half = 0; half < Config::kBlockM / 32; ++half) {
        const float own = step.info_of(step.own_token(half)).position - step.first_key();
#pragma unroll
        for (int slot = 0; slot < 8; ++slot) {
          const float position = __shfl_sync(kAllLanes, own, column_of_slot(slot, quad_lane()));
#pragma unroll
          for (int row = 0; row < kLaneRows; ++row) {
            visit(row, 8 * half + slot, fabsf(position - keys[row]));
          }
        }
      }
    }
  };
};

}  // namespace fmha::score_mod
