// One call of the attention backward pass, with checked sizes.
#pragma once

#include <cmath>

#include "core/problem/block_bounds.h"
#include "core/problem/row_ranges.h"

namespace fmha {

// The query gradient is summed in float32, in square chunks of this many rows and columns.
inline constexpr int kChunkSide = 64;
inline constexpr int kChunkElements = kChunkSide * kChunkSide;

// What the weights and their gradients need of a band: 64 query rows of one head. Rows are in the
// order of `statistic_index`.
struct BandStatistics {
  // Beyond this, the rounding of lse would show in the weights.
  static constexpr float kLargeLse = 1024.f;
  // Where NaN is confined, a row that has any gets this shift and a delta of zero. Its visible
  // weights overflow, and so spoil their keys' gradients, while hidden ones stay zero.
  static constexpr float kNanShift = -0x1.5p127f;

  float shifts[kChunkSide];  // lse, in base 2 unless `has_large_lse`. +inf if it is -inf.
  float deltas[kChunkSide];  // The row's out . out_gradient - lse_gradient.
  // The head's, since reading them from global memory would hold up every step.
  HeadSeed seed;
  float slope;
  uint16_t has_large_lse;
  uint16_t has_rows_to_clear;  // Only where NaN is confined.

  // Whether a row's query and output gradient may hold anything, and must be read as zeros.
  static FMHA_HOST_DEVICE bool must_clear(float shift) {
    return shift == INFINITY || shift == kNanShift;
  }
};

static_assert(sizeof(BandStatistics) == 528, "Exported programs bring scratch for this size.");

// Lets a lane of a tensor-core fragment read four of its columns at once.
FMHA_HOST_DEVICE constexpr int statistic_index(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
}

// The scratch memory. Its size depends on the shapes alone, not on the GPU or the kernel.
struct BackwardScratch {
  int head_bands;   // Even, since a block of queries may be two bands.
  int band_chunks;  // Enough for the head size.

  float* sums;                 // [bands, band_chunks, kChunkElements]
  BandStatistics* statistics;  // [bands]
  int* additions;              // [bands]: how many turns at the sums have been announced.
  int* tiles_taken;

  static BackwardScratch of(const ForwardProblem& problem, void* memory) {
    BackwardScratch scratch{2 * divide_rounding_up(problem.queries, 2 * kChunkSide),
                            divide_rounding_up(problem.head_size, kChunkSide)};
    const int64_t bands = int64_t{problem.batch} * problem.query_heads * scratch.head_bands;
    scratch.sums = static_cast<float*>(memory);
    scratch.statistics = reinterpret_cast<BandStatistics*>(scratch.chunk(bands, 0));
    scratch.additions = reinterpret_cast<int*>(scratch.statistics + bands);
    scratch.tiles_taken = scratch.additions + bands;
    return scratch;
  }

  // In words of four bytes, with a share of `tiles_taken`.
  int band_words() const { return band_chunks * kChunkElements + sizeof(BandStatistics) / 4 + 2; }

  FMHA_HOST_DEVICE float* chunk(int64_t band, int index) const {
    return sums + (band * band_chunks + index) * kChunkElements;
  }
};

// Which gradients of its keys a kernel, or a part of one, keeps. One for the slopes keeps neither.
enum class Role { kBoth, kValues, kKeys, kSlopes };

// Its rows are keys. It has one column if the bias is the same for all queries, or else whole
// groups in the order of `statistic_index`, so that a lane adds to four sums at once.
struct BiasGradient {
  static constexpr int kGroupColumns = 16;

  float* values = nullptr;
  int64_t count;
  PairShape shape;
  AxisMap sharers;  // Numbers the key heads, counted through the batch, that add to the same sums.
};

// A query row's sums over its keys, of weights that are not rounded. The last two let the caller
// take the error of the row's delta out of the first.
struct SlopeTerms {
  float of_slope;   // The gradient.
  float of_logits;  // Their gradients.
  float distance;   // Each times its weight.
};

// The gradients of keys and values: [batch, keys, key heads, parts, head or value size].
struct KeyArrays {
  DataType type;
  void *keys, *values;
};

// To make more tiles, a key head's query heads and their tokens are cut into so many shares. Each
// pair of shares makes a part of its gradients.
struct Splits {
  int heads = 1, tokens = 1;

  FMHA_HOST_DEVICE int parts() const { return heads * tokens; }
};

struct BackwardProblem {
  ForwardProblem forward;     // Its results are inputs here.
  const void* out_gradient;   // Like `out`, in the inputs' type.
  const float* lse_gradient;  // Like `lse`. Null if it is zero.

  DataType query_gradient_type;
  void* query_gradient;     // Like `query`. Not yet multiplied by a scale that is an array.
  KeyArrays key_gradients;  // With one part.
  KeyArrays key_parts;      // Scratch in float32, with room for `most_parts`.
  int most_parts = 1;
  BiasGradient bias_gradient;
  SlopeTerms* slope_terms;  // Like `lse`, or null.
  BackwardScratch scratch;
  RowRanges ranges;    // For a ragged batch without a table of rows.
  BlockSights sights;  // With a table of rows.

  // The launch decides these.
  Splits splits;
  bool clears_sums = false;  // Beforehand, so that no tile need overwrite them.

  // Whether a tile may mix rows and keys that must not spoil each other, since zero times NaN is
  // NaN.
  FMHA_HOST_DEVICE bool confines_nan() const {
    return !forward.is_dense() || forward.options.masks_pairs();
  }

  // With `ranges`, this only bounds the live rows.
  FMHA_HOST_DEVICE Visibility visibility(int element) const {
    if (!ranges.exist()) return forward.visibility(element);
    const auto [queries, keys] = ranges.totals[element];
    return {queries, keys, -queries, keys};
  }

  // The same for a table of rows.
  FMHA_HOST_DEVICE Visibility bounds(int element) const {
    if (forward.is_dense()) return forward.visibility(element);
    const int queries = forward.query_offsets.total(element);
    const int keys = forward.key_offsets.total(element);
    return {queries, keys, -queries, keys};
  }

  FMHA_HOST_DEVICE int live_queries(int element) const {
    return (sights.exist() ? bounds(element) : visibility(element)).query_length;
  }

  // It is exact without a table of rows.
  FMHA_HOST_DEVICE bool may_see_a_key(int element, int token) const {
    if (sights.exist()) return !bounds(element).keys_of_live(token).empty();
    if (visibility(element).keys_of_live(token).empty()) return false;
    return !ranges.exist() ||
           !ranges.keys_of_query[int64_t{element} * forward.queries + token].empty();
  }

  FMHA_HOST_DEVICE int64_t band_index(int element, int head, int band) const {
    return (int64_t{element} * forward.query_heads + head) * scratch.head_bands + band;
  }
};

}  // namespace fmha
