// The online softmax of a lane's two rows.
//
// A row's weights are exp(scale * (score - peak)). The peak need not be the row's true maximum,
// only near enough that no weight overflows. So it is found for the first block, and then left
// alone until a block's weights come out too large. Most blocks thus skip the maximum, its
// shuffles and the rescaling of the output, which are a third of the usual instructions.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/tile/fragment.cuh"
#include "kernels/common/tile/lse.cuh"

namespace fmha {

// What turns the accumulated output of a lane's `kept_row` into its results.
struct RowSummary {
  float inverse_sum;  // 0 if the row is dead or saw no key.
  // The sum of the weights as the product took them, if the kernel kept it. The output over this is
  // a true mean of the values, so what they have in common cancels in the backward pass.
  float rounded_sum;
  Lse lse;

  FMHA_DEVICE void scale_output(float factor) {
    inverse_sum = inverse_sum == 0.f ? 0.f : inverse_sum * factor;
    rounded_sum = __fdividef(rounded_sum, factor);
  }

  // One more logit, whose value is zero.
  FMHA_DEVICE void add_sink(float sink) {
    const Lse peak = larger_lse(Lse{fmaxf(sink, -FLT_MAX)}, lse);
    const float of_keys = __expf(lse - peak), of_sink = __expf(Lse{sink} - peak);
    scale_output(of_keys == 0.f ? 0.f : __fdividef(of_keys, of_keys + of_sink));
    // The backward pass finds the keys' share from `lse`, however small it is. The larger weight is
    // 1, or 0 without keys and sink. So the product is the smaller, and unlike fminf it keeps NaN.
    lse = peak + log1pf(of_keys * of_sink + (fmaxf(of_keys, of_sink) - 1.f));
  }
};

// A thread's own, in shared memory, for kernels that have no register left.
struct SharedFloat {
  float* of_threads;

  FMHA_DEVICE operator float&() const { return of_threads[anew(threadIdx.x)]; }
};

// What finds `RowSummary::rounded_sum`.
enum class RoundedSums {
  kNone,
  kByLanes,    // Two more instructions for each weight.
  kByProduct,  // The caller's, on the tensor cores.
};

// With `kHasBias` a score may be any float: models hide keys with the lowest one. `Weight` is the
// type to which weights are rounded. `Cell` holds the two numbers that are least used: it is a
// float, or a `SharedFloat`.
template <class Weight, bool kHasBias, RoundedSums kRoundedSums, class Cell = float>
class OnlineSoftmax {
 public:
  // A peak's weight is 2^kGain, for types that have little range below one. e4m3's leaves a sum of
  // weights room to be 3.5 times the peak's.
  static constexpr int kGain = std::is_same_v<Weight, E4m3>      ? 7
                               : std::is_same_v<Weight, Float16> ? 5
                                                                 : 0;

  FMHA_DEVICE void use_cells(Cell peak, Cell rounded_sum) {
    peak_ = peak, rounded_sum_ = rounded_sum;
  }

  // The scale must be positive.
  FMHA_DEVICE void set_scale(float scale) { scale_log2_ = scale * kLog2OfE; }

  // A dead row's peak is NaN. That fails every comparison, so whatever the row holds has no say in
  // which path its warp takes, nor thereby in how its neighbours are rounded.
  FMHA_DEVICE void reset(bool is_kept_row_live) { peak() = is_kept_row_live ? kNoPeak : NAN; }

  // After this, `update` can stand in for `start`.
  FMHA_DEVICE void clear() {
    sum_[0] = sum_[1] = rounded_sum() = 0.f, shift_[0] = shift_[1] = kNoPeak;
  }

  // Turns the first block's scores into weights, in place.
  template <int kColumns>
  FMHA_DEVICE void start(Fragment<kColumns>& scores) {
    float peaks[kLaneRows];
    spread_rows(peak_, peaks);
    raise_peaks(scores, peaks);
    exponentiate(scores, peaks, sum_);
    rounded_sum() = 0.f;
  }

  // After `start` or `update`, and before any dropout. The first keys come last: they are often
  // sinks, and small terms would be lost after them.
  template <class Weights>
  FMHA_DEVICE void add_rounded(Weights& weights) {
    if constexpr (kRoundedSums == RoundedSums::kByLanes) {
      float sums[kLaneRows];
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        constexpr int kLast = Weights::kSlots - 1;
        float even = weights.value_at(row, kLast - 1), odd = weights.value_at(row, kLast);
#pragma unroll
        for (int slot = kLast - 3; slot >= 0; slot -= 2) {
          even += weights.value_at(row, slot), odd += weights.value_at(row, slot + 1);
        }
        sums[row] = even + odd;
      }
      rounded_sum() += pair_sum(sums);
    }
  }

  // For `RoundedSums::kByProduct`, before the next block's `update`.
  FMHA_DEVICE void add_rounded_sum(float of_pair) { rounded_sum() += of_pair; }

  // A block weighed against the peaks as they are. If that fails for any lane, the block must go
  // through `update`. The tests are on sums, which bound their terms.
  struct Attempt {
    float sums[kLaneRows];
    bool fails;
    float rounded_sums[kLaneRows];
  };

  // `exponent(row, slot, shift)` is a logit in base 2, less the shift.
  template <class Exponent, class Element, int kColumns>
  FMHA_DEVICE Attempt attempt(Exponent exponent, PackedFragment<Element, kColumns>& weights) const {
    float added[kLaneRows], rounded[kLaneRows];
#pragma unroll
    for (int pair = 0; pair < kColumns / 8; ++pair) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float low = fast_exp2(exponent(row, 2 * pair, shift_[row]));
        const float high = fast_exp2(exponent(row, 2 * pair + 1, shift_[row]));
        added[row] = (pair == 0 ? low : added[row] + low) + high;
        weights.at(row, pair) = pack<Element>(low, high);
        const float first = weights.value_at(row, 2 * pair);
        rounded[row] =
            (pair == 0 ? first : rounded[row] + first) + weights.value_at(row, 2 * pair + 1);
      }
    }
    const bool fails = fmaxf(added[0], added[1]) > kLargestWeight;
    return {{added[0], added[1]}, fails, {rounded[0], rounded[1]}};
  }

  // e4m3 has so little room that a sum of more than 16 terms would often fail for no reason.
  template <class Exponent, int kColumns>
  FMHA_DEVICE Attempt attempt(Exponent exponent, ByteFragment<kColumns>& weights) const {
    constexpr int kSums = kColumns / 64;
    float added[kSums][kLaneRows];
#pragma unroll
    for (int four = 0; four < kColumns / 16; ++four) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        float terms[4], &sum = added[four % kSums][row];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          terms[index] = fast_exp2(exponent(row, 4 * four + index, shift_[row]));
          sum = four < kSums && index == 0 ? terms[0] : sum + terms[index];
        }
        weights.at(row, four) = pack_e4m3(terms[0], terms[1], terms[2], terms[3]);
      }
    }
    Attempt result = {{added[0][0], added[0][1]}, fmaxf(added[0][0], added[0][1]) > kLargestE4m3};
#pragma unroll
    for (int index = 1; index < kSums; ++index) {
      result.sums[0] += added[index][0], result.sums[1] += added[index][1];
      result.fails |= fmaxf(added[index][0], added[index][1]) > kLargestE4m3;
    }
    return result;
  }

  FMHA_DEVICE void accept(const Attempt& attempt) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) sum_[row] += attempt.sums[row];
    if constexpr (kRoundedSums == RoundedSums::kByLanes)
      rounded_sum() += pair_sum(attempt.rounded_sums);
  }

  // If these return false, as they then do for the whole warp, only `weights` has changed.

  template <class Exponent, class Weights>
  FMHA_DEVICE bool try_exponents(Exponent exponent, Weights& weights) {
    Attempt result = attempt(exponent, weights);
    // This keeps the rounded sums in the same basic block, where they fill the exponentials' gaps.
    if constexpr (kRoundedSums == RoundedSums::kByLanes)
      result.fails |= fmaxf(result.rounded_sums[0], result.rounded_sums[1]) > kLargestWeight * 2;
    // The lowest float, as a bias, would not overflow even against the lack of a peak.
    if (any_lane(result.fails | (kHasBias && lacks_a_peak()))) return false;
    accept(result);
    return true;
  }

  template <int kColumns, class Weights>
  FMHA_DEVICE bool try_with_old_peaks(Fragment<kColumns>& scores, Weights& weights) {
    return try_exponents(
        [&](int row, int slot, float shift) {
          return fmaf(scores.at(row, slot), scale_log2_, -shift);
        },
        weights);
  }

  // Then attempts are of no use.
  FMHA_DEVICE bool lacks_a_peak() const { return shift_[0] == kNoPeak || shift_[1] == kNoPeak; }

  // Turns a block's scores into weights against new peaks, and rescales `out` to match.
  template <int kColumns, class Sums>
  FMHA_DEVICE void update(Fragment<kColumns>& scores, Sums& out) {
    float old_peaks[kLaneRows], added[kLaneRows], shrink[kLaneRows];
    spread_rows(peak_, old_peaks);
    float peaks[] = {old_peaks[0], old_peaks[1]};
    raise_peaks(scores, peaks);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      shrink[row] = fast_exp2((old_peaks[row] - peaks[row]) * scale_log2_);
    exponentiate(scores, peaks, added);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) sum_[row] = fmaf(sum_[row], shrink[row], added[row]);
    rounded_sum() *= of_kept_row(shrink);
    out.scale_rows(shrink);
  }

  // `scale` is that of `set_scale`. The backward pass must find the same logit for the peak.
  FMHA_DEVICE RowSummary summarize(float scale) const {
    const float sum = sum_of_pairs(pair_sum(sum_));
    const float inverse_sum = __fdividef(1.f, sum);
    const Lse lse = Lse::of(peak_, scale, without_gain(__logf(sum), kLogOf2));
    const bool is_empty = sum == 0.f || isnan(float(peak_));
    return {is_empty ? 0.f : inverse_sum,
            kRoundedSums == RoundedSums::kNone ? sum : sum_of_pairs(rounded_sum_),
            {is_empty ? -INFINITY : lse.high, lse.low}};
  }

 private:
  FMHA_DEVICE float& peak() { return peak_; }
  FMHA_DEVICE float& rounded_sum() { return rounded_sum_; }

  // Finite, so that differences of peaks are never inf - inf.
  static constexpr float kNoPeak = -FLT_MAX;
  static constexpr float kLargestE4m3 = 448.f;
  // A weight that is nearly all of its row must be the peak, and so a power of two, or its rounding
  // would outweigh the other keys in the gradients.
  static constexpr float kLargestWeight = 1024 << kGain;
  // score * scale - shift is one instruction, but the shift is a rounded peak * scale. Beyond this
  // size the rounding shows in the exponent, and the peak is subtracted from the score instead.
  static constexpr float kLargestShift = 4096.f;

  static FMHA_DEVICE float without_gain(float exponent, float unit = 1.f) {
    return kGain == 0 ? exponent : exponent - kGain * unit;
  }

  template <int kColumns>
  FMHA_DEVICE void raise_peaks(Fragment<kColumns>& scores, float (&peaks)[kLaneRows]) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      // Two chains a row hide the latency of the comparison.
      float even = scores.at(row, 0), odd = scores.at(row, 1);
#pragma unroll
      for (int slot = 2; slot < Fragment<kColumns>::kSlots; slot += 2) {
        even = fmaxf(even, scores.at(row, slot));
        odd = fmaxf(odd, scores.at(row, slot + 1));
      }
      float largest = quad_maximum(fmaxf(even, odd));
      if constexpr (std::is_same_v<Weight, E4m3>)
        largest += margin_for(even - largest, odd - largest);
      peaks[row] = largest > peaks[row] ? largest : peaks[row];
    }
    peak() = of_kept_row(peaks);
  }

  // Where weights have little room above the peak, a flat row would keep passing it. So the peak
  // becomes the log-sum-exp of the quad's eight maxima, which are given less their largest. That is
  // no more than the row's `lse`, so a weight that underflows is as small a share of the total. The
  // margin is a whole number of bits, which keeps the largest weight exact.
  FMHA_DEVICE float margin_for(float even, float odd) const {
    const float sum = quad_sum(fast_exp2(even * scale_log2_) + fast_exp2(odd * scale_log2_));
    const float bits = rintf(__log2f(fmaxf(sum, 1.f)));  // NaN, without any key, gives 0.
    return __fdividef(bits, scale_log2_);
  }

  template <int kColumns>
  FMHA_DEVICE void exponentiate(Fragment<kColumns>& scores, const float (&peaks)[kLaneRows],
                                float (&sums)[kLaneRows]) {
    constexpr int kSlots = Fragment<kColumns>::kSlots;
    float shift[kLaneRows], base[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float scaled = peaks[row] * scale_log2_;
      const bool too_large = fabsf(scaled) > kLargestShift;
      shift[row] = without_gain(too_large ? 0.f : scaled);
      base[row] = too_large && (kHasBias || peaks[row] != kNoPeak) ? peaks[row] : 0.f;
      // Against this shift any visible score overflows, which sends its block to `update`.
      shift_[row] = too_large ? kNoPeak : without_gain(scaled);
    }
    if (__builtin_expect(any_lane(base[0] != 0.f || base[1] != 0.f), false)) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        scores.at(0, slot) -= base[0];
        scores.at(1, slot) -= base[1];
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        float& score = scores.at(row, slot);
        score = fast_exp2(fmaf(score, scale_log2_, -shift[row]));
        sums[row] = slot == 0 ? score : sums[row] + score;
      }
    }
    // Or the compiler puts the additions off until the sums are read, and holds on to every term.
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]));
  }

  float scale_log2_;
  Cell peak_;               // The kept row's, in units of the raw scores.
  float shift_[kLaneRows];  // The peaks in the exponent's units.
  float sum_[kLaneRows];    // Of this lane's weights only.
  Cell rounded_sum_;        // The kept row's, over a pair of lanes.
};

}  // namespace fmha
