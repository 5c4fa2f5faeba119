// One call of the attention backward pass, with checked sizes.
#pragma once

#include <cmath>

#include "core/problem/block_bounds.h"
#include "core/problem/row_ranges.h"

namespace fmha {

// dQ is accumulated in float32 (`dq_accum`), in square chunks of this many rows and columns.
inline constexpr int kChunkSide = 64;
inline constexpr int kChunkElements = kChunkSide * kChunkSide;

// What P and dS need of a q_block: 64 query rows of one head, in the order of `stats_index`.
struct QBlockStats {
  // Beyond this, the rounding of lse would show in P.
  static constexpr float kLargeLse = 1024.f;
  // Where NaN is confined, a row that has any gets this shift and a delta of zero. Its visible
  // entries of P overflow, and so spoil their keys' dK and dV, while hidden ones stay zero.
  static constexpr float kNanShift = -0x1.5p127f;

  float shifts[kChunkSide];  // lse, in base 2 unless `has_large_lse`. +inf if it is -inf.
  float deltas[kChunkSide];  // The row's dot(O, dO) - dlse.
  // The head's, since reading them from global memory would hold up every step.
  HeadSeed seed;
  float slope;
  uint16_t has_large_lse;
  uint16_t has_rows_to_clear;  // Only where NaN is confined.

  // Whether a row's Q and dO may hold anything, and must be read as zeros.
  static FMHA_HOST_DEVICE bool must_clear(float shift) {
    return shift == INFINITY || shift == kNanShift;
  }
};

// Lets a lane of a tensor-core fragment read four of its columns at once.
FMHA_HOST_DEVICE constexpr int stats_index(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
}

// The scratch memory. Its size depends on the shapes alone, not on the GPU or the kernel.
struct BackwardScratch {
  int q_blocks_per_head;   // Even, since an M block may be two q_blocks.
  int chunks_per_q_block;  // Enough for the head size.

  float* dq_accum;     // [q_blocks, chunks_per_q_block, kChunkElements]
  QBlockStats* stats;  // [q_blocks]
  int* dq_semaphore;   // [q_blocks]: the ticket up to which tiles may add to dq_accum.
  int* tile_counter;   // The first of `q_blocks` words.

  static int q_blocks_for(int queries) { return 2 * ceil_div(queries, 2 * kChunkSide); }

  static BackwardScratch of(const ForwardProblem& problem, void* memory) {
    BackwardScratch scratch{q_blocks_for(problem.queries), ceil_div(problem.head_size, kChunkSide)};
    const int64_t q_blocks =
        int64_t{problem.batch} * problem.query_heads * scratch.q_blocks_per_head;
    scratch.dq_accum = static_cast<float*>(memory);
    scratch.stats = reinterpret_cast<QBlockStats*>(scratch.chunk(q_blocks, 0));
    scratch.dq_semaphore = reinterpret_cast<int*>(scratch.stats + q_blocks);
    scratch.tile_counter = scratch.dq_semaphore + q_blocks;
    return scratch;
  }

  FMHA_HOST_DEVICE float* chunk(int64_t q_block, int index) const {
    return dq_accum + (q_block * chunks_per_q_block + index) * kChunkElements;
  }
};

// Which of dK and dV a kernel or a warpgroup accumulates. The last two have neither.
enum class Role { kBoth, kDv, kDk, kDq, kDslopes };

// The bias's gradient. Its rows are keys. It has one column if the bias is the same for all
// queries, or else whole groups in the order of `stats_index`, so that a lane adds to four sums at
// once. In a short call its rows are queries, and its columns keys.
struct DBias {
  static constexpr int kGroupColumns = 16;

  float* values = nullptr;
  int64_t count;
  PairShape shape;
  AxisMap sharers;  // Numbers the key heads, counted through the batch, that add to the same sums.
};

// A query row's sums over its keys for the ALiBi slope's gradient, from unrounded P. The last two
// let the caller take the error of the row's delta out of the first.
struct SlopeTerms {
  float of_slope;   // The gradient.
  float of_logits;  // The sum of the logits' gradients.
  float distance;   // The sum of P * distance.
};

// dK and dV: [batch, keys, key heads, head or value size], or their `DkvPartials`.
struct DkvArrays {
  DataType type;
  void *keys, *values;
};

// Equal tiles that would leave most of the last wave idle are each cut into parts of their M
// blocks. The tiles before them stay whole, and need no partials.
struct LastWave {
  int parts = 1;
  int first_tile = 0, first_row = 0;  // The rows of dK and dV are counted head by head.
};

// To make more tiles, a key head's query heads (its GQA group) and their tokens are split so many
// ways, or else the last wave is. Each part makes a partial of dK and dV.
struct Splits {
  int heads = 1, tokens = 1;
  LastWave last_wave;
  bool are_summed = false;  // Then the head splits add to one partial, in turn.

  FMHA_HOST_DEVICE int columns() const { return heads * tokens; }
  FMHA_HOST_DEVICE int parts() const { return columns() * last_wave.parts; }
  FMHA_HOST_DEVICE int partials() const { return are_summed ? 1 : parts(); }
};

// The preprocess and postprocess kernels are bound by memory, which half the SMs can keep
// busy. So in a large pass they run beside the main kernel, and the three hand each other ranges
// of heads. Ranges are counted through the batch.
struct PassOverlap {
  int preprocess_sms = 0;  // The main kernel starts on the others. 0 if nothing overlaps.
  FastDivmod range_heads;  // Whole GQA groups.
  int range_q_blocks, range_arrivals;  // What a range's two counters end at.
  int whole_ranges;                    // The rest have more tiles, and wait for the kernel's end.
  int *preprocessed, *accumulated;     // [ranges]

  FMHA_HOST_DEVICE bool exists() const { return preprocess_sms > 0; }
};

struct BackwardProblem {
  ForwardProblem forward;  // Its results are inputs here.
  const void* dout;        // Like `out`, in the inputs' type.
  const float* dlse;       // Like `lse`. Null if it is zero.

  DataType dq_type;
  void* dq;  // Like `query`. Not yet multiplied by a scale that is an array.
  DkvArrays dkv;
  float* partials_scratch;  // For `DkvPartials`.
  int64_t partials_words = 0;
  int max_partials = 1;  // For each row.
  DBias dbias;
  SlopeTerms* slope_terms;  // Like `lse`, or null.
  bool has_nonlinear_function = false;
  BackwardScratch scratch;
  RowRanges ranges;          // For varlen without a row table.
  BlockBounds block_bounds;  // With a row table.

  // The launch decides these.
  Splits splits;
  PassOverlap overlap;
  bool clears_dq_accum = false;  // Beforehand, so that no tile need overwrite it.
  bool repeats_dlogits = false;  // Then another launch adds them to the tables' gradients.
  float log_prob_gain = 0;       // P comes out so much larger: see `HeadScales::kProbGain`.

  bool is_part = false;  // Whether `out` is of more keys than the call has.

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

  // The same for a row table.
  FMHA_HOST_DEVICE Visibility bounds(int element) const {
    if (forward.is_dense()) return forward.visibility(element);
    const int queries = forward.query_offsets.total(element);
    const int keys = forward.key_offsets.total(element);
    return {queries, keys, -queries, keys};
  }

  FMHA_HOST_DEVICE int live_queries(int element) const {
    return (block_bounds.exist() ? bounds(element) : visibility(element)).query_length;
  }

  // It is exact without a row table.
  FMHA_HOST_DEVICE bool may_see_a_key(int element, int token) const {
    if (block_bounds.exist()) return !bounds(element).keys_of_live(token).empty();
    if (visibility(element).keys_of_live(token).empty()) return false;
    return !ranges.exist() ||
           !ranges.keys_of_query[int64_t{element} * forward.queries + token].empty();
  }

  FMHA_HOST_DEVICE int64_t key_rows() const {
    return int64_t{forward.batch} * forward.key_heads * forward.keys;
  }

  FMHA_HOST_DEVICE int64_t dkv_row(int element, int key, int key_head) const {
    return (int64_t{element} * forward.keys + key) * forward.key_heads + key_head;
  }

  FMHA_HOST_DEVICE int head_range_of(int element, int head) const {
    return overlap.range_heads.divmod(element * forward.query_heads + head).quotient;
  }

  // What turns dS K into `dq`.
  FMHA_HOST_DEVICE float dq_factor(int element, int key_head) const {
    if (forward.head_scales) return forward.head_scales_of(element, key_head).dq;
    return forward.scales.values ? 1.f : forward.scales.constant;
  }

  FMHA_HOST_DEVICE int64_t q_block_index(int element, int head, int q_block) const {
    return (int64_t{element} * forward.query_heads + head) * scratch.q_blocks_per_head + q_block;
  }
};

}  // namespace fmha
