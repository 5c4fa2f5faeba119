// A consumer warp of the decode kernel: the online softmax of 16 query rows over a share of the
// keys.
//
// The row max is exact, so no row owes a bit to another.
#pragma once

#include "kernels/decode/epilogue.cuh"

namespace fmha::decode {

template <class Config>
class Consumer {
 public:
  FMHA_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        warp_(warp),
        gemms_(params.problem, warp % Config::kTeamWarps),
        logits_(params),
        epilogue_(params, shared) {}

  FMHA_DEVICE void run() {
    for (PipelineState<Config::kSplitSlots> slot;; slot.advance()) {
      shared_.announced[slot.stage()].wait(slot.phase());
      const DecodeSplit& split = shared_.splits[slot.stage()];
      if (split.count == 0) return;
      start(split, layout_of(split));
      run_steps(split, layout_of(split));
      Stage& stage = shared_.stages[state_.stage()];
      epilogue_.sync_consumers();
      hand_in(stage, rows_of(split) - layout_of(split).first_row(team()));
      epilogue_.sync_consumers();
      epilogue_.merge_teams(split, layout_of(split), stage);
      release();
      epilogue_.combine_if_last(split);
    }
  }

 private:
  using Stage = typename Config::Stage;
  using Output = typename Gemms<Config>::Output;
  static constexpr float kInverseGain = 1.f / (1 << Config::kGain);
  static constexpr float kMinUnit = FLT_MIN / kInverseGain;

  FMHA_DEVICE int team() const { return warp_ / Config::kTeamWarps; }

  // These are worked out again after each barrier, and so hold no register in between.
  FMHA_DEVICE int rows_of(const DecodeSplit& split) const {
    return split.work.queries * problem_.group_heads;
  }
  FMHA_DEVICE TeamLayout layout_of(const DecodeSplit& split) const {
    return TeamLayout::of<Config>(shared_.schedule, rows_of(split));
  }

  FMHA_DEVICE void start(const DecodeSplit& split, TeamLayout layout) {
    const int head = layout.head(team()), first_row = layout.first_row(team());
    logits_.start_tile(split, split.first_head + head, first_row);
    const QueryRow rows[] = {QueryRow::at(params_, first_row + row_in_warp(0)),
                             QueryRow::at(params_, first_row + row_in_warp(1))};
    float scale = problem_.scales.constant;
    float value_scale = 1.f;
    sinks_[0] = sinks_[1] = -INFINITY;
    if (params_.has_factors) {
      const ServingStep& step = params_.step;
      const int element = split.element, key_head = split.first_head + head;
      scale = step.options.scales.at(element, 0, 0, scale) *
              step.key_scales.at(element, key_head, 0, 1.f);
      value_scale = step.value_scales.at(element, key_head, 0, 1.f);
      if (step.options.sinks.values && split.index == 0 && layout.key_share(team()) == 0) {
        const float* const sinks = step.options.sinks.of(element, key_head);
        sinks_[0] = sinks[rows[0].head_in_group], sinks_[1] = sinks[rows[1].head_in_group];
      }
    }
    if (params_.step.rotary.size > 0) wait_for_prior_kernel();
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto* const query =
          static_cast<const uint16_t*>(problem_.query) +
          int64_t{rows[row].index(problem_, split, head)} * problem_.head_size;
      gemms_.load_query(row, query, rows[row].token < split.work.queries ? problem_.head_size : 0);
      row_max_[row] = -FLT_MAX, row_sum_[row] = 0.f;
    }
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) factors_[row] = scale * gemms_.narrow_query(row);
    if (Config::kIs8Bit && problem_.value_scales.is_by_row) value_scale = kMinUnit;
    out_ = {}, units_ = {{value_scale, value_scale}};
  }

  // It keeps the last stage.
  FMHA_DEVICE void run_steps(const DecodeSplit& split, TeamLayout layout) {
    const bool has_rows = layout.first_row(team()) < rows_of(split);
    const int step_keys = shared_.schedule.step_keys(), first_row = layout.head(team()) * step_keys;
#pragma unroll 1
    for (Range left = split.keys;; release()) {
      shared_.full[state_.stage()].wait(state_.phase());
      if (reinterpret_cast<const int&>(shared_.has_bad_page[state_.stage()]))
        row_sum_[0] = row_sum_[1] = NAN;
      const int keys = has_rows ? min(step_keys, left.end - left.begin) : 0;
#pragma unroll 1
      for (int key = layout.key_share(team()) * kDecodeBlockKeys; key < keys;
           key += layout.key_shares() * kDecodeBlockKeys) {
        run_block(first_row + key, left.begin + key);
      }
      left.begin += step_keys;
      if (left.empty()) return;
    }
  }

  FMHA_DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) shared_.empty[state_.stage()].arrive();
    state_.advance();
  }

  // `first_row` is the stage's.
  FMHA_DEVICE void run_block(int first_row, int first_key) {
    const Stage& stage = shared_.stages[state_.stage()];
    Scores scores = gemms_.compute_qk(stage, first_row);
    scores.scale_rows(factors_);
    if constexpr (Config::kTeamWarps > 1) sum_over_team(scores);
    if (Config::kIs8Bit && problem_.key_scales.is_by_row) {
      const LaneScales scales(shared_.key_scales[state_.stage()] + first_row);
      for_each_score(scores, [&](float& score, int, int slot) { score *= scales.of_slot[slot]; });
    }
    logits_.modify(scores, first_key);
    KeyHalves kept = {~0u, ~0u};
    if (__builtin_expect(!logits_.is_interior(first_key), false)) {
      if (logits_.hides_live_keys()) {
        logits_.mask(scores, first_key);
        kept = confine_nan(scores, stage, first_row);
      } else {
        logits_.hide_dead_keys(scores, first_key);
      }
    }
    if (Config::kIs8Bit && problem_.value_scales.is_by_row) {
      softmax(scores, units_);
      apply_value_scales(scores, LaneScales(shared_.value_scales[state_.stage()] + first_row));
    } else {
      softmax(scores, out_);
    }
    gemms_.accumulate_pv(out_, scores, stage, first_row, kept);
  }

  // All its warps add in the same order, and so get the same bits.
  FMHA_DEVICE void sum_over_team(Scores& scores) {
    auto* const buffers = shared_.scores + exchange_ * Config::kConsumerWarps;
    exchange_ ^= 1;
    float4* const halves = reinterpret_cast<float4*>(scores.values);
    buffers[warp_][lane_index()] = halves[0], buffers[warp_][kWarpSize + lane_index()] = halves[1];
    sync_threads(2 + team(), Config::kTeamWarps * kWarpSize);
    scores = {};
#pragma unroll
    for (int index = 0; index < 2 * Config::kTeamWarps; ++index) {
      const float4 terms =
          buffers[team() * Config::kTeamWarps + index / 2][index % 2 * kWarpSize + lane_index()];
      float* const sums = scores.values + index % 2 * 4;
      sums[0] += terms.x, sums[1] += terms.y, sums[2] += terms.z, sums[3] += terms.w;
    }
  }

  // Zero times NaN is NaN. So a value that is not finite is left out of the GEMM, and spoils the
  // rows that see it here.
  FMHA_DEVICE KeyHalves confine_nan(Scores& scores, const Stage& stage, int first_row) {
    const KeyHalves finite = gemms_.finite_values(stage, first_row);
    if (!any_lane(~(finite.words[0] & finite.words[1]))) return finite;
    float factors[] = {0.25f, 0.25f};
    for_each_score(scores, [&](float& score, int row, int slot) {
      if (score != -INFINITY && !(finite.words[slot / 2] >> slot % 2 * 16 & 1)) factors[row] = NAN;
    });
    out_.scale_rows({quad_sum(factors[0]), quad_sum(factors[1])});
    return finite;
  }

  // Logits become P, and `out` is rescaled to match.
  template <class Accumulator>
  FMHA_DEVICE void softmax(Scores& scores, Accumulator& out) {
    float row_max[] = {row_max_[0], row_max_[1]};
    for_each_score(scores,
                   [&](float& logit, int row, int) { row_max[row] = fmaxf(row_max[row], logit); });
    if (any_lane(row_max[0] > row_max_[0] || row_max[1] > row_max_[1]))
      raise_row_max({quad_max(row_max[0]), quad_max(row_max[1])}, out);
    for_each_score(scores, [&](float& score, int row, int) {
      score = fast_exp2(fmaf(score - row_max_[row], kLog2OfE, Config::kGain));
      row_sum_[row] += score;
    });
  }

  template <class Accumulator>
  FMHA_DEVICE void raise_row_max(const float (&row_max)[kLaneRows], Accumulator& out) {
    float rescale[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      rescale[row] = row_max[row] == row_max_[row] ? 1.f : __expf(row_max_[row] - row_max[row]);
      row_max_[row] = row_max[row], row_sum_[row] = __fmul_rn(row_sum_[row], rescale[row]);
    }
    out.scale_rows(rescale);
  }

  // Those of a lane's four keys.
  struct LaneScales {
    float of_slot[Scores::kSlots];

    FMHA_DEVICE explicit LaneScales(const float* of_block) {
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot)
        of_slot[slot] = of_block[column_of_slot(slot, quad_lane())];
    }
  };

  // P takes the values' scales along. A row's unit is its largest product so far, so that they fill
  // float16's range whatever their size.
  FMHA_DEVICE void apply_value_scales(Scores& probs, const LaneScales& scales) {
    float largest[] = {kMinUnit, kMinUnit};
    for_each_score(probs, [&](float& prob, int row, int slot) {
      prob = prob == 0.f ? 0.f : __fmul_rn(prob, kInverseGain) * scales.of_slot[slot];
      largest[row] = fmaxf(largest[row], fabsf(prob));
    });
    float (&units)[kLaneRows] = units_.of_row;
    if (any_lane(largest[0] > units[0] || largest[1] > units[1])) {
      float rescale[kLaneRows];
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float unit = fmaxf(units[row], quad_max(largest[row]));
        rescale[row] = unit == units[row] ? 1.f : __fdividef(units[row], unit), units[row] = unit;
      }
      out_.scale_rows(rescale);
    }
    probs.scale_rows(
        {__fdividef(1 / kInverseGain, units[0]), __fdividef(1 / kInverseGain, units[1])});
  }

  // Leaves the first `rows` of the warp's in shared memory, with the sink and without the gain.
  FMHA_DEVICE void hand_in(Stage& stage, int rows) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float row_max = fmaxf(row_max_[row], sinks_[row]);
      const float weight = __expf(row_max_[row] - row_max) * kInverseGain;
      const float sum = fmaf(quad_sum(row_sum_[row]), weight, __expf(sinks_[row] - row_max));
      if (row_in_warp(row) >= rows) continue;
      if (quad_lane() == 0 && warp_ % Config::kTeamWarps == 0)
        shared_.states[team()][row_in_warp(row)] = {row_max, sum};
      // One after the other, since their product could underflow.
      const auto scaled = [&](float value) {
        return Config::kIs8Bit ? __fmul_rn(value, weight) * units_.of_row[row] : value * weight;
      };
      const uint32_t first = epilogue_.index_of(team(), row_in_warp(row), gemms_.column_of(0, 0));
#pragma unroll
      for (int index = 0; index < 2 * Gemms<Config>::kOutGroups; ++index) {
        const float2 pair = gemms_.pair_of(out_, row, index / 2, index % 2);
        const int offset = gemms_.column_of(index / 2, index % 2) - gemms_.column_of(0, 0);
        reinterpret_cast<float2&>(epilogue_.floats_in(stage)[epilogue_.moved(first, offset)]) = {
            scaled(pair.x), scaled(pair.y)};
      }
    }
    __syncwarp();
  }

  template <class Visit>
  static FMHA_DEVICE void for_each_score(Scores& scores, Visit visit) {
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index)
      visit(scores.at(index % kLaneRows, index / kLaneRows), index % kLaneRows, index / kLaneRows);
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int warp_;
  Gemms<Config> gemms_;
  Logits logits_;
  const Epilogue<Config> epilogue_;

  typename Config::State state_;
  int exchange_ = 0;
  Output out_;
  float row_max_[kLaneRows], row_sum_[kLaneRows];  // The sums are of this lane's keys only.
  float factors_[kLaneRows], sinks_[kLaneRows];
  RowFactors units_;  // What the rows of O stand to be multiplied by.
};

}  // namespace fmha::decode
