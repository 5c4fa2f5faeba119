// The online softmax of a lane's two rows, with a lazily updated row max.
//
// P = exp(scale * (S - row max)). The row max need not be the true maximum, only near enough that P
// does not overflow. So it is found for the first block, and then left stale until a block's P
// comes out too large. Most blocks thus skip the maximum, its shuffles and the rescale of O, which
// are a third of the usual instructions.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/problem/forward_problem.h"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/common/tile/lse.cuh"

namespace fmha {

// What turns the accumulated output of a lane's `kept_row` into its results.
struct RowSummary {
  float inverse_sum;  // 0 if the row is dead or saw no key.
  // The row sum of P as rounded for the PV GEMM, if the kernel kept it. The output over this is a
  // true mean of the values, so what they have in common cancels in the backward pass.
  float rounded_sum;
  Lse lse;

  FMHA_DEVICE void scale_output(float factor) {
    inverse_sum = inverse_sum == 0.f ? 0.f : inverse_sum * factor;
    rounded_sum = __fdividef(rounded_sum, factor);
  }

  // An attention sink: one more logit, whose value is zero.
  FMHA_DEVICE void add_sink(float sink) {
    const Lse lse_max = max_lse(Lse{fmaxf(sink, -FLT_MAX)}, lse);
    const float of_keys = __expf(lse - lse_max), of_sink = __expf(Lse{sink} - lse_max);
    scale_output(of_keys == 0.f ? 0.f : __fdividef(of_keys, of_keys + of_sink));
    // The backward pass finds the keys' share from `lse`, however small it is. The larger term is
    // 1, or 0 without keys and sink. So the product is the smaller, and unlike fminf it keeps NaN.
    lse = lse_max + log1pf(of_keys * of_sink + (fmaxf(of_keys, of_sink) - 1.f));
  }
};

// A thread's own, in shared memory, for kernels that have no register left.
struct SharedFloat {
  float* of_threads;

  FMHA_DEVICE operator float&() const { return of_threads[opaque(threadIdx.x)]; }
};

// What finds `RowSummary::rounded_sum`.
enum class RoundedSums {
  kNone,
  kByLanes,  // Two more instructions for each entry of P.
  kByMma,    // The caller, with an MMA.
};

// With `kHasBias` a score may be any float: models hide keys with the lowest one. `Prob` is the
// type to which P is rounded. `Cell` holds the two numbers that are least used: it is a float, or a
// `SharedFloat`. With two `kScales`, each row has its own.
template <class Prob, bool kHasBias, RoundedSums kRoundedSums, class Cell = float, int kScales = 1>
class OnlineSoftmax {
 public:
  // P at the row max is 2^kGain, for types that have little range below one. e4m3's gain leaves
  // room for a sum of P to be 3.5 times that.
  static constexpr int kGain = std::is_same_v<Prob, E4m3>      ? 7
                               : std::is_same_v<Prob, Float16> ? 5
                                                               : 0;

  FMHA_DEVICE void use_cells(Cell kept_max, Cell rounded_sum) {
    row_max_ = kept_max, rounded_sum_ = rounded_sum;
  }

  // For kernels that may be asked for the max logits. These stay in the kernel's parameters.
  FMHA_DEVICE void follow(const MaxLogits& max_logits) {
    max_prob_ = kGain == 0 ? max_logits.max_prob : max_logits.max_prob_with_gain;
    log_sum_weight_ = max_logits.log_sum_weight;
  }

  // With `ForwardProblem::row_max_slack`, `update` leaves the max of each row whose own attempt
  // could have passed, and so gives it the attempt's bits.
  FMHA_DEVICE void allow_slack(float slack) { slack_ = slack; }

  // The scale must be positive.
  FMHA_DEVICE void set_scale(float scale, int row = 0) { scales_log2_[row] = scale * kLog2OfE; }

  // A dead row's row max is NaN. That fails every comparison, so whatever the row holds has no say
  // in which path its warp takes, nor thereby in how its neighbours are rounded.
  FMHA_DEVICE void reset(bool is_kept_row_live) { kept_max() = is_kept_row_live ? kNoMax : NAN; }

  // After this, `update` can stand in for `start`.
  FMHA_DEVICE void clear() {
    row_sum_[0] = row_sum_[1] = rounded_sum() = 0.f, shift_[0] = shift_[1] = kNoMax;
  }

  // Turns the first block's scores into P, in place.
  template <int kColumns>
  FMHA_DEVICE void start(Fragment<kColumns>& scores) {
    float row_max[kLaneRows];
    spread_rows(row_max_, row_max);
    update_row_max(scores, row_max, 0.f);
    exponentiate(scores, row_max, row_sum_);
    rounded_sum() = 0.f;
  }

  // After `start` or `update`, and before any dropout. The first keys come last: they are often
  // sinks, and small terms would be lost after them.
  template <class Probs>
  FMHA_DEVICE void add_rounded(Probs& probs) {
    if constexpr (kRoundedSums == RoundedSums::kByLanes) {
      float sums[kLaneRows];
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        constexpr int kLast = Probs::kSlots - 1;
        float even = probs.value_at(row, kLast - 1), odd = probs.value_at(row, kLast);
#pragma unroll
        for (int slot = kLast - 3; slot >= 0; slot -= 2) {
          even += probs.value_at(row, slot), odd += probs.value_at(row, slot + 1);
        }
        sums[row] = even + odd;
      }
      rounded_sum() += pair_sum(sums);
    }
  }

  // For `RoundedSums::kByMma`, before the next block's `update`.
  FMHA_DEVICE void add_rounded_sum(float of_pair) { rounded_sum() += of_pair; }

  // A block's P against the stale row max. If that fails for any lane, the block must go through
  // `update`. The overflow tests are on row sums, which bound their terms.
  struct Attempt {
    float sums[kLaneRows];
    bool fails;
    float rounded_sums[kLaneRows];
  };

  // `exponent(row, slot, shift)` is a logit in base 2, less the shift.
  template <class Exponent, class Element, int kColumns>
  FMHA_DEVICE Attempt attempt(Exponent exponent, PackedFragment<Element, kColumns>& probs) const {
    float added[kLaneRows], rounded[kLaneRows];
#pragma unroll
    for (int pair = 0; pair < kColumns / 8; ++pair) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float low = fast_exp2(exponent(row, 2 * pair, shift_[row]));
        const float high = fast_exp2(exponent(row, 2 * pair + 1, shift_[row]));
        added[row] = (pair == 0 ? low : added[row] + low) + high;
        probs.at(row, pair) = pack<Element>(low, high);
        const float first = probs.value_at(row, 2 * pair);
        rounded[row] =
            (pair == 0 ? first : rounded[row] + first) + probs.value_at(row, 2 * pair + 1);
      }
    }
    const bool fails = fmaxf(added[0], added[1]) > max_prob_;
    return {{added[0], added[1]}, fails, {rounded[0], rounded[1]}};
  }

  // e4m3 has so little room that a sum of more than 16 terms would often fail for no reason.
  template <class Exponent, int kColumns>
  FMHA_DEVICE Attempt attempt(Exponent exponent, Fp8Fragment<kColumns>& probs) const {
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
        probs.at(row, four) = pack_e4m3(terms[0], terms[1], terms[2], terms[3]);
      }
    }
    Attempt result = {{added[0][0], added[0][1]}, fmaxf(added[0][0], added[0][1]) > kMaxE4m3};
#pragma unroll
    for (int index = 1; index < kSums; ++index) {
      result.sums[0] += added[index][0], result.sums[1] += added[index][1];
      result.fails |= fmaxf(added[index][0], added[index][1]) > kMaxE4m3;
    }
    return result;
  }

  FMHA_DEVICE void accept(const Attempt& attempt) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) row_sum_[row] += attempt.sums[row];
    if constexpr (kRoundedSums == RoundedSums::kByLanes)
      rounded_sum() += pair_sum(attempt.rounded_sums);
  }

  // For a caller that makes a block's P against the stale row max, and sums it, in its own way.
  FMHA_DEVICE const auto& shifts() const { return shift_; }
  FMHA_DEVICE void add_to_sum(int row, float term) { row_sum_[row] += term; }

  // True in some lane of a quad, if a row's sum is less than so many times P at the row max.
  FMHA_DEVICE bool may_sum_to_less_than(float times) const {
    return fminf(row_sum_[0], row_sum_[1]) < times * (1 << kGain) / 4;
  }

  // If these return false, as they then do for the whole warp, only `probs` has changed.

  template <class Exponent, class Probs>
  FMHA_DEVICE bool try_exponents(Exponent exponent, Probs& probs) {
    Attempt result = attempt(exponent, probs);
    // This keeps the rounded sums in the same basic block, where they fill the exponentials' gaps.
    if constexpr (kRoundedSums == RoundedSums::kByLanes)
      result.fails |= fmaxf(result.rounded_sums[0], result.rounded_sums[1]) > kMaxProb * 2;
    // The lowest float, as a bias, would not overflow even against `kNoMax`.
    if (any_lane(result.fails | (kHasBias && lacks_row_max()))) return false;
    accept(result);
    return true;
  }

  template <int kColumns, class Probs>
  FMHA_DEVICE bool try_stale_max(Fragment<kColumns>& scores, Probs& probs) {
    return try_exponents(
        [&](int row, int slot, float shift) {
          return fmaf(scores.at(row, slot), scale_log2(row), -shift);
        },
        probs);
  }

  // The same for a block that a mask cuts, 32 keys at a time. `mask_group(group)` masks their
  // scores, or says that the whole warp sees none of them. They then cost no exponentials.
  template <class MaskGroup, class Element, int kColumns>
  FMHA_DEVICE bool try_in_groups(MaskGroup mask_group, Fragment<kColumns>& scores,
                                 PackedFragment<Element, kColumns>& probs) {
    static_assert(kRoundedSums != RoundedSums::kByLanes);
    Attempt result = {};
#pragma unroll
    for (int group = 0; group < kColumns / 32; ++group) {
      PackedFragment<Element, 32> own = {};
      if (mask_group(group)) {
        const auto exponent = [&](int row, int slot, float shift) {
          return fmaf(scores.at(row, 8 * group + slot), scale_log2(row), -shift);
        };
        const Attempt part = attempt(exponent, own);
        result.sums[0] += part.sums[0], result.sums[1] += part.sums[1];
      }
#pragma unroll
      for (int word = 0; word < 8; ++word) probs.words[8 * group + word] = own.words[word];
    }
    if (any_lane(fmaxf(result.sums[0], result.sums[1]) > max_prob_)) return false;
    accept(result);
    return true;
  }

  // If so, attempts are of no use.
  FMHA_DEVICE bool lacks_row_max() const { return shift_[0] == kNoMax || shift_[1] == kNoMax; }

  // Turns a block's scores into P against an updated row max, and rescales `out` to match.
  template <int kColumns, class Accumulator>
  FMHA_DEVICE void update(Fragment<kColumns>& scores, Accumulator& out) {
    float old_max[kLaneRows], added[kLaneRows], rescale[kLaneRows];
    spread_rows(row_max_, old_max);
    float row_max[] = {old_max[0], old_max[1]};
    update_row_max(scores, row_max, slack_);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      rescale[row] = fast_exp2((old_max[row] - row_max[row]) * scale_log2(row));
    exponentiate(scores, row_max, added);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      row_sum_[row] = fmaf(row_sum_[row], rescale[row], added[row]);
    rounded_sum() *= of_kept_row(rescale);
    out.scale_rows(rescale);
  }

  // The sum of P so far. All lanes call this.
  FMHA_DEVICE float row_sum(int row) const { return quad_sum(row_sum_[row]); }

  FMHA_DEVICE RowSummary summarize() const {
    return summarize(of_kept_row(scales_log2_) * kLogOf2);
  }

  // `scale` is that of `set_scale`. The backward pass must find the same logit for the row max.
  FMHA_DEVICE RowSummary summarize(float scale) const {
    const float sum = sum_of_pairs(pair_sum(row_sum_));
    const float inverse_sum = __fdividef(1.f, sum);
    const Lse lse = Lse::of(row_max_, scale, without_gain(__logf(sum), kLogOf2), log_sum_weight_);
    const bool is_empty = sum == 0.f || isnan(float(row_max_));
    return {is_empty ? 0.f : inverse_sum,
            kRoundedSums == RoundedSums::kNone ? sum : sum_of_pairs(rounded_sum_),
            {is_empty ? -INFINITY : lse.high, lse.low}};
  }

 private:
  FMHA_DEVICE float scale_log2(int row) const { return scales_log2_[row % kScales]; }
  FMHA_DEVICE float& kept_max() { return row_max_; }
  FMHA_DEVICE float& rounded_sum() { return rounded_sum_; }

  // Finite, so that differences of row maxima are never inf - inf.
  static constexpr float kNoMax = -FLT_MAX;
  static constexpr float kMaxE4m3 = 448.f;
  // An entry of P that is nearly all of its row must be at the row max, and so a power of two, or
  // its rounding would outweigh the other keys in the gradients.
  static constexpr float kMaxProb = 1024 << kGain;
  // score * scale - shift is one instruction, but the shift is a rounded row max * scale. Beyond
  // this size the rounding shows in the exponent, and the row max is subtracted from the score
  // instead.
  static constexpr float kMaxShift = 4096.f;

  static FMHA_DEVICE float without_gain(float exponent, float unit = 1.f) {
    return kGain == 0 ? exponent : exponent - kGain * unit;
  }

  template <int kColumns>
  FMHA_DEVICE void update_row_max(Fragment<kColumns>& scores, float (&row_max)[kLaneRows],
                                  float slack_log2) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float slack = slack_log2 > 0.f ? __fdividef(slack_log2, scale_log2(row)) : 0.f;
      // Two chains a row hide the latency of the comparison.
      float even = scores.at(row, 0), odd = scores.at(row, 1);
#pragma unroll
      for (int slot = 2; slot < Fragment<kColumns>::kSlots; slot += 2) {
        even = fmaxf(even, scores.at(row, slot));
        odd = fmaxf(odd, scores.at(row, slot + 1));
      }
      float largest = quad_max(fmaxf(even, odd));
      if constexpr (std::is_same_v<Prob, E4m3>)
        largest += margin_for(even - largest, odd - largest, scale_log2(row));
      const float limit = slack > 0.f ? __fadd_rd(row_max[row], slack) : row_max[row];
      row_max[row] = largest > limit ? largest : row_max[row];
    }
    kept_max() = of_kept_row(row_max);
  }

  // Where P has little room above the row max, a flat row would keep passing it. So the row max
  // becomes the log-sum-exp of the quad's eight maxima, which are given less their largest. That is
  // no more than the row's `lse`, so an entry that underflows is as small a share of the row sum.
  // The margin is a whole number of bits, which keeps the largest entry exact.
  static FMHA_DEVICE float margin_for(float even, float odd, float scale_log2) {
    const float sum = quad_sum(fast_exp2(even * scale_log2) + fast_exp2(odd * scale_log2));
    const float bits = rintf(__log2f(fmaxf(sum, 1.f)));  // NaN, without any key, gives 0.
    return __fdividef(bits, scale_log2);
  }

  template <int kColumns>
  FMHA_DEVICE void exponentiate(Fragment<kColumns>& scores, const float (&row_max)[kLaneRows],
                                float (&sums)[kLaneRows]) {
    constexpr int kSlots = Fragment<kColumns>::kSlots;
    float shift[kLaneRows], base[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float scaled = row_max[row] * scale_log2(row);
      const bool too_large = fabsf(scaled) > kMaxShift;
      shift[row] = without_gain(too_large ? 0.f : scaled);
      base[row] = too_large && (kHasBias || row_max[row] != kNoMax) ? row_max[row] : 0.f;
      // Against this shift any visible score overflows, which sends its block to `update`.
      shift_[row] = too_large ? kNoMax : without_gain(scaled);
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
        score = fast_exp2(fmaf(score, scale_log2(row), -shift[row]));
        sums[row] = slot == 0 ? score : sums[row] + score;
      }
    }
    // Or the compiler puts the additions off until the sums are read, and holds on to every term.
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]));
  }

  float max_prob_ = kMaxProb, log_sum_weight_ = 1.f, slack_ = 0.f;
  float scales_log2_[kScales];
  Cell row_max_;              // The kept row's, in units of the raw scores.
  float shift_[kLaneRows];    // The row max in the exponent's units.
  float row_sum_[kLaneRows];  // Of this lane's entries of P only.
  Cell rounded_sum_;          // The kept row's, over a pair of lanes.
};

}  // namespace fmha
