// An additive bias: logit = score * scale + bias[query, key].
#pragma once

#include "arch/atomics.cuh"
#include "core/dispatch/features.h"
#include "kernels/common/score_mod/bias_fragment.cuh"
#include "kernels/common/score_mod/bias_staged.cuh"
#include "kernels/common/score_mod/hooks.cuh"
#include "kernels/common/tile/forward/retry.cuh"

namespace fmha::score_mod {

// Its derivative by the score is one, and the bias's own gradient is that of the logits.
struct Bias {
  static constexpr Feature kFeature = kBias;
  static constexpr bool kSaturates = false, kStashes = false, kIsShift = true;

  static FMHA_DEVICE float factor_after(const ScoreOptions&) { return 1.f; }

  template <class Config>
  class Forward : public ForwardHooks {
   public:
    // A kernel that always has a bias lends each warp shared memory to stage it in.
    FMHA_DEVICE void stage_in(BiasBuffers<Config::kBlockN>& buffers) { source_ = Source(buffers); }

    template <class Tile>
    FMHA_DEVICE void look_up(const LaneRows<Tile>& rows) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        rows_[row] = rows.tile.first_bias + rows.offset_in(rows.problem.options.bias.shape, row);
      }
    }

    FMHA_DEVICE void load(const ScoreOptions& options, int first_key, bool has_next) {
      if constexpr (kIsStaged) {
        source_.load(options.bias, rows_, first_key, has_next);
      } else {
        source_.load(options.bias, rows_, first_key);
      }
    }

    FMHA_DEVICE void apply(const ScoreOptions& options, Fragment<Config::kBlockN>& scores,
                           float factor, int first_key) {
      if (__builtin_expect(Config::is_retry(options), false)) saturate_scores(scores, factor);
      source_.add_to(scores, factor, options.bias, rows_, first_key);
    }

   private:
    static constexpr bool kIsStaged = Config::always_has(kBias);
    using Source =
        std::conditional_t<kIsStaged, StagedBias<typename Config::Element, Config::kBlockN>,
                           BiasFragment<typename Config::Element, Config::kBlockN>>;

    int64_t rows_[kLaneRows] = {};
    Source source_;
  };

  template <class Config>
  class Backward : public BackwardHooks {
   public:
    using Scores = Fragment<Config::kBlockM>;

    template <class Step>
    FMHA_DEVICE void load(const Step& step) {
      source_.load(step.options().bias, {row_of(step, 0), row_of(step, 1)}, step.first_token());
    }

    template <class Step>
    FMHA_DEVICE void apply(const Step& step, Scores& scores, float factor) {
      source_.add_to(scores, factor, step.options().bias, {row_of(step, 0), row_of(step, 1)},
                     step.first_token());
    }

    template <class Step>
    FMHA_DEVICE void differentiate(const Step& step, Scores& dlogits) const {
      if (!step.problem.dbias.values) return;
      // In place, as no registers are left. The scale is a power of two, so it divides out exactly.
      constexpr bool kIsHalf = std::is_same_v<typename Config::Element, Float16>;
      const float& scale = step.tile.dlogits_scale;
      if (kIsHalf && step.problem.forward.head_scales) dlogits.scale_rows({scale, scale});
      add_dbias(step, dlogits);
      if (kIsHalf && step.problem.forward.head_scales) {
        const float inverse = __uint_as_float(2 * __float_as_uint(1.f) - __float_as_uint(scale));
        dlogits.scale_rows({inverse, inverse});
      }
    }

   private:
    template <class Step>
    static FMHA_DEVICE int64_t row_of(const Step& step, int row) {
      return step.tile.first_bias + step.options().bias.shape.row_offset(
                                        step.head_in_group(), step.first_key() + row_in_warp(row));
    }

    // One lane makes all of a tile's additions to a sum, so they come in a fixed order.
    template <class Step>
    static FMHA_DEVICE void add_dbias(const Step& step, Scores& dlogits) {
      const PairShape& shape = step.problem.dbias.shape;
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const int key = step.first_key() + row_in_warp(row);
        float* const sums = step.problem.dbias.values + step.tile.first_dbias +
                            shape.row_offset(step.head_in_group(), key);
        if (shape.columns == 1) {
          float sum = 0.f;
#pragma unroll
          for (int slot = 0; slot < Scores::kSlots; ++slot) sum += dlogits.at(row, slot);
          red_add_if(key < shape.rows && quad_lane() == 0, sums, quad_sum(sum));
          continue;
        }
        if (key < shape.rows) {
          float* const first = sums + step.first_token() + 4 * quad_lane();
#pragma unroll
          for (int slot = 0; slot < Scores::kSlots; slot += 4) {
            if (4 * slot >= shape.columns - step.first_token()) break;
            red_add4(first + 4 * slot, {dlogits.at(row, slot), dlogits.at(row, slot + 1),
                                        dlogits.at(row, slot + 2), dlogits.at(row, slot + 3)});
          }
        }
        __syncwarp();
      }
    }

    BiasFragment<typename Config::Element, Config::kBlockM> source_;
  };
};

}  // namespace fmha::score_mod
