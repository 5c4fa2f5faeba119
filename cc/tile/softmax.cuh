// The online softmax of a lane's two rows.
//
// A row's weights are exp(scale * (score - peak)). The peak need not be the row's true maximum,
// only near enough that no weight overflows. So it is found for the first block, and then left
// alone until a block's weights come out too large. Most blocks thus skip the maximum, its
// shuffles and the rescaling of the output, which are a third of the usual instructions.
#pragma once

#include <cfloat>
#include <cmath>

#include "tile/fragment.cuh"

namespace fmha {

// What turns the rows' accumulated output into their results.
struct RowSummaries {
  float inverse_sum[kLaneRows];  // 0 if the row is dead or saw no key.
  float lse[kLaneRows];

  // One more logit, whose value is zero.
  FMHA_DEVICE void add_sink(int row, float sink) {
    const float peak = fmaxf(fmaxf(lse[row], sink), -FLT_MAX);
    const float of_keys = __expf(lse[row] - peak), total = of_keys + __expf(sink - peak);
    inverse_sum[row] *= of_keys == 0.f ? 0.f : __fdividef(of_keys, total);
    lse[row] = peak + __logf(total);
  }
};

// It fits float16.
inline constexpr int kWidestWeight = 32768;

// With `kHasBias` a score may be any float: models hide keys with the lowest one. A peak's weight
// is 2^kGain, for types that have little range below one.
template <bool kHasBias, int kGain = 0, int kLargestWeight = kWidestWeight>
class OnlineSoftmax {
 public:
  // The scale must be positive.
  FMHA_DEVICE void set_scale(float scale) { scale_log2_ = scale * kLog2OfE; }

  // A dead row's peak is NaN. That fails every comparison, so whatever the row holds has no say in
  // which path its warp takes, nor thereby in how its neighbours are rounded.
  FMHA_DEVICE void reset(int row, bool is_live) { peak_[row] = is_live ? kNoPeak : NAN; }

  // After this, `update` can stand in for `start`.
  FMHA_DEVICE void clear(int row) { sum_[row] = 0.f, shift_[row] = kNoPeak; }

  // Turns the first block's scores into weights, in place.
  template <int kColumns>
  FMHA_DEVICE void start(Fragment<kColumns>& scores) {
    raise_peaks(scores);
    exponentiate(scores, sum_);
  }

  // A block weighed against the peaks as they are. If that fails for any lane, the block must go
  // through `update`. The tests are on sums, which bound their terms.
  struct Attempt {
    float sums[kLaneRows];
    bool fails;
  };

  // `exponent(row, slot, shift)` is a logit in base 2, less the shift.
  template <class Exponent, class Element, int kColumns>
  FMHA_DEVICE Attempt attempt(Exponent exponent, PackedFragment<Element, kColumns>& weights) const {
    float added[kLaneRows];
#pragma unroll
    for (int pair = 0; pair < kColumns / 8; ++pair) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float low = fast_exp2(exponent(row, 2 * pair, shift_[row]));
        const float high = fast_exp2(exponent(row, 2 * pair + 1, shift_[row]));
        added[row] = (pair == 0 ? low : added[row] + low) + high;
        weights.at(row, pair) = pack<Element>(low, high);
      }
    }
    return {{added[0], added[1]}, fmaxf(added[0], added[1]) > kLargestWeight};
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
  }

  // If these return false, as they then do for the whole warp, only `weights` has changed.

  template <class Exponent, class Weights>
  FMHA_DEVICE bool try_exponents(Exponent exponent, Weights& weights) {
    const Attempt result = attempt(exponent, weights);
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
    const float old_peak[kLaneRows] = {peak_[0], peak_[1]};
    float added[kLaneRows], shrink[kLaneRows];
    raise_peaks(scores);
    exponentiate(scores, added);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      shrink[row] = fast_exp2((old_peak[row] - peak_[row]) * scale_log2_);
      sum_[row] = fmaf(sum_[row], shrink[row], added[row]);
    }
    out.scale_rows(shrink);
  }

  FMHA_DEVICE RowSummaries summarize() const {
    RowSummaries summaries;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = quad_sum(sum_[row]);
      const float inverse_sum = __fdividef(1.f, sum);
      const float lse = kHasBias ? fmaf(peak_[row], scale_log2_ * kLogOf2, __logf(sum))
                                 : fmaf(peak_[row], scale_log2_, __log2f(sum)) * kLogOf2;
      const bool is_empty = sum == 0.f || isnan(peak_[row]);
      summaries.inverse_sum[row] = is_empty ? 0.f : inverse_sum;
      summaries.lse[row] = is_empty ? -INFINITY : without_gain(lse, kLogOf2);
    }
    return summaries;
  }

 private:
  // Finite, so that differences of peaks are never inf - inf.
  static constexpr float kNoPeak = -FLT_MAX;
  static constexpr float kLargestE4m3 = 448.f;
  // score * scale - shift is one instruction, but the shift is a rounded peak * scale. Beyond this
  // size the rounding shows in the exponent, and the peak is subtracted from the score instead.
  static constexpr float kLargestShift = 65536.f;

  static FMHA_DEVICE float without_gain(float exponent, float unit = 1.f) {
    return kGain == 0 ? exponent : exponent - kGain * unit;
  }

  template <int kColumns>
  FMHA_DEVICE void raise_peaks(Fragment<kColumns>& scores) {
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
      if constexpr (kGain > 0) largest += margin_for(even - largest, odd - largest);
      peak_[row] = largest > peak_[row] ? largest : peak_[row];
    }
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
  FMHA_DEVICE void exponentiate(Fragment<kColumns>& scores, float (&sums)[kLaneRows]) {
    constexpr int kSlots = Fragment<kColumns>::kSlots;
    float shift[kLaneRows], base[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float scaled = peak_[row] * scale_log2_;
      const bool too_large = fabsf(scaled) > kLargestShift;
      shift[row] = without_gain(too_large ? 0.f : scaled);
      base[row] = too_large && (kHasBias || peak_[row] != kNoPeak) ? peak_[row] : 0.f;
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
  float peak_[kLaneRows];   // In units of the raw scores.
  float shift_[kLaneRows];  // The peak in the exponent's units.
  float sum_[kLaneRows];    // Of this lane's weights only, until `summarize`.
};

}  // namespace fmha
