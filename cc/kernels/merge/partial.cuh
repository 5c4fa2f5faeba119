// Merges attention states: out = sum of exp(part's lse - lse) * part's out, in one pass.
//
// A plain sum is the same with every lse zero, and without the final division.
#pragma once

#include <cfloat>
#include <cmath>

#include "arch/vectors.cuh"
#include "core/scheduler/merge_plan.h"
#include "kernels/common/tile/lse.cuh"

namespace fmha::merge {

// A thread's columns of one row, over the parts so far, weighted against their largest lse.
// `Number` is the type of an lse: float or `Lse`.
template <int kVector, class Number = float>
struct Partial {
  static constexpr bool kHasLowParts = std::is_same_v<Number, Lse>;

  Number lse_max;
  float total, values[kMergeVectors][kVector];
  float total_low;  // What rounding lost. Beside a sink, that may be all of the keys' share.

  // `lse_max` is finite, so that an lse of -inf gives a weight of zero and not NaN.
  static FMHA_DEVICE Partial empty() { return {Number{-FLT_MAX}, 0.f, {}, 0.f}; }

  FMHA_DEVICE float weight_of(Number lse) const { return fast_exp2((lse - lse_max) * kLog2OfE); }

  FMHA_DEVICE void scale_values(float factor) {
#pragma unroll
    for (int index = 0; index < kMergeVectors * kVector; ++index) {
      values[index / kVector][index % kVector] *= factor;
    }
  }

  FMHA_DEVICE void normalize() {
    if (total != 0.f) scale_values(__fdividef(1.f, total));
  }

  FMHA_DEVICE Number lse() const {
    return lse_max + (kHasLowParts ? log1pf(total - 1.f + total_low) : __logf(total));
  }

  FMHA_DEVICE void update_max(Number at_least) {
    const Number old_max = lse_max;
    lse_max = max_lse(lse_max, at_least);
    const float rescale = weight_of(old_max);
    total *= rescale;
    if constexpr (kHasLowParts) total_low *= rescale;
    scale_values(rescale);
  }

  template <class Vectors>
  FMHA_DEVICE void add(Number lse, const Vectors& others, float count = 1.f,
                       float count_low = 0.f) {
    const float weight = weight_of(lse), term = weight * count, sum = fmaf(weight, count, total);
    if constexpr (kHasLowParts)  // Fast2Sum: the order of the terms matters.
      total_low += fmaf(weight, count_low, fmaxf(total, term) - sum + fminf(total, term));
    total = sum;
#pragma unroll
    for (int index = 0; index < kMergeVectors * kVector; ++index) {
      float& value = values[index / kVector][index % kVector];
      value = fmaf(weight, others[index / kVector][index % kVector], value);
    }
  }
};

// Adds up this lane's share of a row's parts. To keep branches from between the loads, those past
// the last part or column read that one again.
template <class Element, int kVector, int kInFlight, class Number = float>
FMHA_DEVICE Partial<kVector, Number> gather(const MergeProblem& problem, const MergePlan& plan,
                                            const MergeProblem::Row& row, int part_lane,
                                            int first_column) {
  auto partial = Partial<kVector, Number>::empty();
  for (int first = row.parts.begin + part_lane; first < row.parts.end;
       first += kInFlight * plan.part_lanes()) {
    Vector<Element, kVector> outs[kInFlight][kMergeVectors];
    Number lses[kInFlight];
    Number lse_max = partial.lse_max;
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const int part = min(first + index * plan.part_lanes(), row.parts.end - 1);
      const int array = problem.array_of(part);
      const int64_t part_row = row.first_row + int64_t{part} * problem.part_rows();
      lses[index] = {problem.lse ? problem.lses[array][part_row] : 0.f};
      if constexpr (std::is_same_v<Number, Lse>) lses[index].low = problem.lse_lows[part_row];
      const auto* out = static_cast<const Element*>(problem.outs[array]) + part_row * problem.size;
#pragma unroll
      for (int vector = 0; vector < kMergeVectors; ++vector) {
        const uint32_t column =
            min(first_column + vector * plan.column_step(), problem.size - kVector);
        outs[index][vector] = Vector<Element, kVector>::load_once(out + column);
      }
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (first + index * plan.part_lanes() >= row.parts.end) high_part(lses[index]) = -INFINITY;
      lse_max = max_lse(lse_max, lses[index]);
    }
    partial.update_max(lse_max);
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      // An empty part's output may be NaN, which a weight of zero would not cancel. Clearing it
      // rather than skipping it keeps the compiler from making its load wait for its lse.
#pragma unroll
      for (auto& vector : outs[index]) vector.clear_if(high_part(lses[index]) == -INFINITY);
      partial.add(lses[index], outs[index]);
    }
  }
  return partial;
}

// Leaves the whole row's result with part lane 0. The order is fixed, so results repeat exactly.
template <int kVector, class Number>
FMHA_DEVICE void reduce_part_lanes(Partial<kVector, Number>& partial, const MergePlan& plan,
                                   int part_lane) {
  __shared__ Partial<kVector, Number> published[kMergeThreads];
  for (int distance = plan.part_lanes() / 2; distance > 0; distance /= 2) {
    if (part_lane >= distance && part_lane < 2 * distance) published[threadIdx.x] = partial;
    __syncthreads();
    if (part_lane < distance) {
      const auto other = published[threadIdx.x + (distance << plan.column_bits)];
      partial.update_max(other.lse_max);
      partial.add(other.lse_max, other.values, other.total, other.total_low);
    }
  }
  if (plan.part_lanes() > 1) __syncthreads();  // The next columns write here again.
}

}  // namespace fmha::merge
