// The forward epilogue: normalises a warp's rows of O, and writes them with their log-sum-exp.
#pragma once

#include "arch/atomics.cuh"
#include "core/dispatch/features.h"
#include "core/scheduler/forward_tile.h"
#include "kernels/common/tile/forward/retry.cuh"
#include "kernels/common/tile/store.cuh"

namespace fmha {

// What a rounded output lacks of acc / `RowSummary::rounded_sum`. As the remainder of a division,
// it is exactly zero where one key has all the probability. All lanes make one.
class OutputRemainder {
 public:
  FMHA_DEVICE OutputRemainder(const RowSummary& summary, int row) {
    const bool is_zero = summary.inverse_sum == 0.f || isinf(summary.rounded_sum);
    divisor_ = __shfl_sync(kAllLanes, is_zero ? 0.f : summary.rounded_sum, row, kLaneRows);
    inverse_ = divisor_ == 0.f ? 0.f : __fdividef(1.f, divisor_);
  }

  FMHA_DEVICE float of(float sum, float result) const {
    return fmaf(-result, divisor_, sum) * inverse_;
  }
  FMHA_DEVICE float quotient(float sum) const { return sum * inverse_ + of(sum, sum * inverse_); }

 private:
  float divisor_, inverse_;
};

FMHA_DEVICE void store_lse(const Destination& destination, OutputRow row, Lse lse, bool with_low) {
  if (!row.exists) return;
  destination.lse[row.index] = lse.high;
  if (with_low && destination.lse_low) destination.lse_low[row.index] = lse.low;
}

// Writes acc * factor in 16 bits, and its remainder. All lanes call this.
template <class Element, int kColumns>
FMHA_DEVICE void store_high_and_low(Element* high, Bfloat16* low, int columns,
                                    Fragment<kColumns>& acc, int row, float factor,
                                    const OutputRemainder& remainder) {
#pragma unroll
  for (int group = 0; group < kColumns / 32; ++group) {
    // Without a branch, ptxas works so far ahead that it spills.
    if (group == 4 && !any_lane(columns > 32 * group)) return;
    uint32_t highs[4], lows[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float even = acc.at(row, group * 8 + word * 2),
                  odd = acc.at(row, group * 8 + word * 2 + 1);
      highs[word] = pack<Element>(even * factor, odd * factor);
      lows[word] = pack<Bfloat16>(remainder.of(even, unpack<Element>(highs[word], false)),
                                  remainder.of(odd, unpack<Element>(highs[word], true)));
    }
    store_group(high, columns, group, highs);
    store_group(low, columns, group, lows);
  }
}

// The high part of `lse` comes as the row max, and leaves as the sum again.
FMHA_DEVICE void report_max_logit(const ForwardProblem& problem, bool counts, int head, Lse& lse) {
  // A NaN that a mask hides is gone in the retry.
  const Retry& retry = problem.options.retry;
  const bool is_final = !isnan(lse.high) || !retry.is_needed || retry.is_running;
  const bool is_left =
      problem.head_scales && problem.head_scales[head / problem.group_heads].needs_tf32;
  if (counts && is_final && !is_left) atomic_max(problem.max_logits.values + head, lse.high);
  lse = lse + 0.f;
  __syncwarp();
}

// `out` has the columns from `first_column` on.
template <class Config, class Tile, int kColumns>
FMHA_DEVICE void store_output(const ForwardProblem& problem, const Tile& tile,
                              const TileRow* warp_rows, RowSummary summary, Fragment<kColumns>& out,
                              int first_column = 0) {
  using Element = typename Config::Element;
  constexpr bool kMayHaveHeadScales =
      std::is_same_v<typename Config::Prob, Float16> && Config::kKeepsResiduals;
  if constexpr (Config::may_have(kBias)) restore_nan(problem.options.retry, summary);
  const auto head = [&] {
    // Each is the form in which ptxas fits those kernels without a spill.
    const uint32_t row =
        Config::kWgTiles == 3 && Config::always_has(kBias)
            ? opaque(threadIdx.x) % kWarpSize / 4 + 8 * (opaque(threadIdx.x) % kLaneRows)
            : opaque(row_in_warp(kept_row()));
    return tile.batch_head(problem, warp_rows[row]);
  };
  if (Config::kKeepsResiduals && __builtin_expect(problem.max_logits.values != nullptr, false)) {
    const bool exists = tile.output_row(problem, warp_rows[opaque(row_in_warp(kept_row()))]).exists;
    report_max_logit(problem, exists && quad_lane() + first_column < kLaneRows, head(),
                     summary.lse);
  }
  if (const float* sinks = tile.sinks(problem); __builtin_expect(sinks != nullptr, false))
    summary.add_sink(sinks[head()]);
  const Destination destination = tile.destination(problem);
  const DataType type = destination.type;
  const bool writes_bytes = Config::always_has(k8BitKv) && type == DataType::kE4m3;
  if (writes_bytes && problem.out_scales)
    summary.inverse_sum = __fdividef(summary.inverse_sum, problem.out_scales[head()]);
  float factors[kLaneRows];
  spread_rows(summary.inverse_sum, factors);
  // An empty row's output may be NaN, from a dead query or from a zero P times other rows' values.
  out.clear_rows({factors[0] == 0.f, factors[1] == 0.f});
  if constexpr (Config::may_have(kRowTable))
    ask_for_retry_unless_finite(problem.options.retry, out);

  const OutputRow rows[] = {tile.output_row(problem, warp_rows[row_in_warp(0)]),
                            tile.output_row(problem, warp_rows[row_in_warp(1)])};
  if (quad_lane() + first_column < kLaneRows) {
    store_lse(destination, kept_row() ? rows[1] : rows[0], summary.lse,
              Config::kKeepsResiduals || Tile::kMayBeSplit);
  }
  // `store` gets the index of a row's first element to write, and how many.
  const auto store_each = [&](auto store) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      store(row, rows[row].index * problem.value_size + first_column,
            rows[row].exists ? problem.value_size - first_column : 0);
    }
  };
  const auto store_as = [&](auto output) {
    out.scale_rows(factors);
    store_each([&](int row, int64_t first, int columns) {
      store_row(static_cast<decltype(output)*>(destination.out) + first, columns, out, row);
    });
  };
  const bool is_precise = Config::kKeepsResiduals && problem.sums_rounded_probs;
  if (writes_bytes) {
    store_as(uint8_t{});
  } else if (Config::always_has(kFloat32) || __builtin_expect(type == DataType::kFloat32, false)) {
    if (is_precise) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const OutputRemainder remainder(summary, row);
#pragma unroll
        for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot)
          out.at(row, slot) = remainder.quotient(out.at(row, slot));
        factors[row] = kMayHaveHeadScales && problem.head_scales
                           ? problem.head_scales_of(tile.place.batch, tile.place.key_head).out
                           : 1.f;
      }
    }
    store_as(float{});
  } else if (is_precise) {
    store_each([&](int row, int64_t first, int columns) {
      store_high_and_low(static_cast<Element*>(destination.out) + first,
                         static_cast<Bfloat16*>(problem.out_low) + first, columns, out, row,
                         factors[row], OutputRemainder(summary, row));
    });
  } else {
    store_as(Element{});
  }
  __syncwarp();  // Or ptxas takes the whole tile loop for divergent, and drops uniform registers.
}

}  // namespace fmha
