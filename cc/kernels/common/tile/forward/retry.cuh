// The retry launch: keeps a value that is not finite from the rows that a mask hides it from: their
// P is zero, but zero times NaN is NaN.
//
// Looking at all values would slow every call. So a first launch only notes if any result is not
// finite, and a second, which otherwise ends at once, does the work again with the steps below.
#pragma once

#include "arch/smem_tile.cuh"
#include "core/problem/score_options.h"
#include "kernels/common/tile/softmax.cuh"

namespace fmha {

FMHA_DEVICE bool is_needless(const Retry& retry) {
  return retry.is_running && !any_lane(*retry.is_needed);
}

template <int kColumns>
FMHA_DEVICE void ask_for_retry_unless_finite(const Retry& retry, Fragment<kColumns>& out) {
  if (!retry.is_needed) return;
  float zeros[kLaneRows] = {};
#pragma unroll
  for (int index = 0; index < kColumns / 2; ++index) {
    zeros[index % 2] = fmaf(out.values[index], 0.f, zeros[index % 2]);
  }
  if (isnan(zeros[0] + zeros[1])) *retry.is_needed = true;
  __syncwarp();
}

// A bias of -inf hides no NaN and no +inf. So in a retry those become huge before it is added...
template <int kColumns>
FMHA_DEVICE void saturate_scores(Fragment<kColumns>& scores, float factor) {
  const float huge = __fdividef(0x1p126f, fmaxf(fabsf(factor), 1.f));
#pragma unroll
  for (float& score : scores.values)
    score = factor < 0.f ? fmaxf(score, -huge) : fminf(score, huge);
}

// ...and a row that has seen one all the same becomes NaN again.
FMHA_DEVICE void restore_nan(const Retry& retry, RowSummary& summary) {
  if (retry.is_running && summary.lse.high > 0x1p100f) summary = {NAN, NAN, {NAN}};
}

// A bit for each key of a block whose value was not finite, and has been cleared.
template <int kKeys>
class ClearedValues {
 public:
  static constexpr int kWords = kKeys / kWarpSize;

  // A whole warp, for the 32 keys of one word. `Stored` is the values' type.
  template <class Stored, class Block>
  FMHA_DEVICE void clear(Block& values, int word) {
    const int key = word * kWarpSize + lane_index();
    uint32_t found = 0;
#pragma unroll 1
    for (int column = 0; column < Block::kColumns; column += 8) {
      found |= non_finite_bits<Stored>(values.chunk_at(key, column));
    }
#pragma unroll 1
    for (int column = 0; column < Block::kColumns; column += 8) {
      if (found) values.chunk_at(key, column) = {};
    }
    const uint32_t bits = __ballot_sync(kAllLanes, found);
    if (lane_index() == 0) words_[word] = bits;
  }

  // A whole warp, for a block that is not looked at.
  FMHA_DEVICE void reset() {
    if (lane_index() < kWords) words_[lane_index()] = 0;
    __syncwarp();
  }

  // Makes NaN of the rows whose P is nonzero for any of these keys. All lanes call this.
  template <class Probs, int kColumns>
  FMHA_DEVICE void spoil(Probs& probs, Fragment<kColumns>& out) const {
    uint32_t seen[kLaneRows] = {};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      // One word at a time: the caller has few registers to spare.
      const uint32_t bits = *const_cast<const volatile uint32_t*>(words_ + word)
                            << (6 - 2 * (opaque(threadIdx.x) % 4));
      add_probs(
          probs, word, [&](int pair) { return signs_as_halves(bits << 1, bits, pair); }, seen);
      asm volatile("" : "+r"(seen[0]), "+r"(seen[1]));
    }
    out.scale_rows({quad_sum(seen[0] ? NAN : 0.25f), quad_sum(seen[1] ? NAN : 0.25f)});
  }

 private:
  // `halves_of(pair)` is all ones in the halves whose keys were cleared, for a lane's four pairs
  // among the word's keys.
  template <class Element, class Halves>
  static FMHA_DEVICE void add_probs(PackedFragment<Element, kKeys>& probs, int word,
                                    Halves halves_of, uint32_t (&seen)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < 4 * kLaneRows; ++index) {
      seen[index % 2] |= probs.at(index % 2, 4 * word + index / 2) & halves_of(index / 2);
    }
  }

  template <class Halves>
  static FMHA_DEVICE void add_probs(PackedFragment<Tf32, kKeys>& probs, int word, Halves halves_of,
                                    uint32_t (&seen)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < 8 * kLaneRows; ++index) {
      const int slot = index / 2;
      const bool is_cleared = halves_of(slot / 2) >> slot % 2 * 16 & 1;
      seen[index % 2] |= is_cleared && probs.value_at(index % 2, 8 * word + slot) != 0.f;
    }
  }

  template <class Halves>
  static FMHA_DEVICE void add_probs(Fp8Fragment<kKeys>& probs, int word, Halves halves_of,
                                    uint32_t (&seen)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < 2 * kLaneRows; ++index) {
      const uint32_t bytes =
          __byte_perm(halves_of(index / 2 * 2), halves_of(index / 2 * 2 + 1), 0x6420);
      seen[index % 2] |= probs.at(index % 2, 2 * word + index / 2) & bytes;
    }
  }

  uint32_t words_[kWords];
};

}  // namespace fmha
