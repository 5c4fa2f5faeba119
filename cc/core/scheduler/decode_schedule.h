// How the decode kernel shares a batch among its CTAs, without a plan kernel (stream-K).
//
// A tile is all query rows of one sequence and a few KV heads, and takes its keys in steps of one
// pipeline stage. The steps of all tiles are numbered through the batch, and each CTA takes an
// equal range. Where a range ends inside a tile, the tile has KV splits, and whichever CTA finishes
// last combines them. A reproducible tile is cut at places of its own, and a CTA takes the splits
// that start in its range.
#pragma once

#include <cmath>

#include "core/problem/forward_problem.h"

namespace fmha {

inline constexpr int kDecodeBlockKeys = 16, kDecodeTeamRows = 16;  // The sides of an MMA.

// A team is the warps that share 16 query rows. They split the columns, 128 to each.
constexpr int decode_team_warps(int max_size) {
  return max_size <= 128 ? 1 : max_size <= 256 ? 2 : 4;
}

// Queries times group heads of a sequence. Four warps hold so many.
constexpr int max_decode_rows(int max_size) {
  return 4 / decode_team_warps(max_size) * kDecodeTeamRows;
}

// Softmax's state for a row of a KV split. Its output is not normalised.
struct alignas(8) RowState {
  float max, sum;
};

struct DecodeScratch {
  static constexpr int kMaxCtas = 256;
  static constexpr int kMaxFixedSplits = 32, kMinFixedKeys = 512;

  // For which each CTA needs room, if no tile has more `keys`. Other CTAs may work on its last tile
  // while it is still at an earlier one.
  static FMHA_HOST_DEVICE int cta_splits(int keys, bool reproducible) {
    return 2 * (reproducible ? clamp(ceil_div(keys, +kMinFixedKeys), 1, +kMaxFixedSplits) : 1);
  }

  int* counters;  // For each CTA: the finished splits of the last tile that starts in its range.
  float* outs;    // [rows, value size]
  RowState* states;
  int rows;

  static DecodeScratch of(int* words, int64_t count, int value_size) {
    const int rows = min<int64_t>((count - kMaxCtas) / (value_size + 2), 1 << 22);
    float* const outs = reinterpret_cast<float*>(words + kMaxCtas);
    return {words, outs, reinterpret_cast<RowState*>(outs + int64_t{rows} * value_size), rows};
  }
};

// What a sequence gives the decode kernel to do.
struct DecodeSequence {
  Span span;
  Range keys;  // Those that its rows see. There are none if another kernel takes it.

  static FMHA_HOST_DEVICE DecodeSequence of(const ForwardProblem& problem, int sequence) {
    const Span span = problem.span_of(sequence);
    if (!problem.is_for_decode_kernel(span)) return {span, {}};
    return {span, span.visibility(problem.window).live_keys()};
  }

  FMHA_HOST_DEVICE int blocks() const {
    return ceil_div(max(keys.end - keys.begin, 0), kDecodeBlockKeys);
  }
};

// Over all sequences.
struct DecodeSurvey {
  float blocks;
  int longest, queries;

  FMHA_HOST_DEVICE DecodeSurvey operator+(const DecodeSurvey& other) const {
    return {blocks + other.blocks, max(longest, other.longest), max(queries, other.queries)};
  }
};

// Consecutive steps of one tile, which one CTA takes.
struct DecodeSplit {
  int sequence, element, first_head;
  DecodeSequence work;
  Range steps;
  int index, count;   // Among its tile's.
  int first_cta;      // The one in whose range the tile starts.
  int first_partial;  // The tile's, in scratch.
  int finished;       // How many of the tile's splits the CTA reports after this one.
};

// `kStageBlocks` blocks of 16 keys fill a stage, and `kTeams` teams work on it.
template <int kStageBlocks, int kTeams>
struct DecodeSchedule {
  // Combining takes about as long as this many steps, so shorter tiles are never split.
  static constexpr int kMaxUnsplitSteps = 2;
  static constexpr int kStageKeys = kStageBlocks * kDecodeBlockKeys;

  int head_bits;   // A tile has 2^head_bits KV heads.
  int split_rows;  // Of scratch, for one KV split of one head.
  int cta_splits;  // For which each CTA has scratch.
  int num_ctas;
  int64_t cta_steps, total_steps;

  static FMHA_HOST_DEVICE int row_bits_for(int rows) {
    return (rows > kDecodeTeamRows) + (rows > 2 * kDecodeTeamRows);
  }

  static FMHA_HOST_DEVICE int fixed_split_steps(int steps) {
    return max(ceil_div(steps, +DecodeScratch::kMaxFixedSplits),
               ceil_div(+DecodeScratch::kMinFixedKeys, +kStageKeys));
  }

  FMHA_HOST_DEVICE int heads() const { return 1 << head_bits; }
  FMHA_HOST_DEVICE int step_blocks() const { return kStageBlocks >> head_bits; }
  FMHA_HOST_DEVICE int steps_for(int blocks) const {
    return ceil_div(blocks << head_bits, kStageBlocks);
  }

  // All but the steps. `block_bytes` are those of one head's keys and values.
  static FMHA_HOST_DEVICE DecodeSchedule of(const ForwardProblem& problem,
                                            const DecodeSurvey& survey, int num_ctas,
                                            int scratch_rows, int block_bytes) {
    DecodeSchedule schedule = {
        0, max(survey.queries, 1) * problem.group_heads,
        DecodeScratch::cta_splits(survey.longest * kDecodeBlockKeys, problem.reproducible),
        num_ctas};
    // They would change the order of the additions.
    while (!problem.reproducible &&
           schedule.gains_by_more_heads(problem, survey, scratch_rows, block_bytes))
      ++schedule.head_bits;
    const int cta_rows = schedule.cta_splits * schedule.split_rows << schedule.head_bits;
    if (cta_rows * num_ctas > scratch_rows) schedule.num_ctas = max(scratch_rows / cta_rows, 1);
    return schedule;
  }

  FMHA_HOST_DEVICE void share_out(const ForwardProblem& problem, int64_t steps, int longest_blocks,
                                  int block_bytes) {
    total_steps = steps, cta_steps = max<int64_t>(ceil_div<uint64_t>(steps, num_ctas), 1);
    if (problem.reproducible) return;
    // One CTA reads all partials of a tile, which must not take longer than its steps did.
    const float partial_steps = split_bytes(problem, head_bits) / (kStageBlocks * block_bytes);
    cta_steps = max<int64_t>(
        cta_steps, static_cast<int>(ceilf(sqrtf(steps_for(longest_blocks) * partial_steps))));
  }

 private:
  FMHA_HOST_DEVICE float split_bytes(const ForwardProblem& problem, int bits) const {
    return static_cast<float>(split_rows * problem.value_size * static_cast<int>(sizeof(float))
                              << bits);
  }

  // Tiles of several heads read whole pages, and are fewer. But each has more splits to combine.
  FMHA_HOST_DEVICE bool gains_by_more_heads(const ForwardProblem& problem,
                                            const DecodeSurvey& survey, int scratch_rows,
                                            int block_bytes) const {
    constexpr float kFreeBytes = 48 * 1024, kFreeShare = 1.f / 64;
    const int bits = head_bits + 1;
    const float cta_blocks = survey.blocks * problem.key_heads / num_ctas;
    const bool fits = problem.key_heads % (1 << bits) == 0 &&
                      1 << (bits + row_bits_for(split_rows)) <= kTeams &&
                      (num_ctas * cta_splits * split_rows << bits) <= scratch_rows;
    const float splits_times_blocks = static_cast<float>(survey.longest << bits) + cta_blocks;
    return fits && cta_blocks >= 4 * kStageBlocks &&
           splits_times_blocks * split_bytes(problem, bits) <=
               cta_blocks * max(kFreeBytes, cta_blocks * block_bytes * kFreeShare);
  }
};

// Where a CTA's range starts.
struct DecodeStart {
  int sequence;
  int64_t first_step;  // The sequence's.
};

// A CTA's way through its splits.
template <class Schedule>
class DecodeWalk {
 public:
  // The range must not be empty.
  FMHA_HOST_DEVICE DecodeWalk(const ForwardProblem& problem, const Schedule& schedule, int cta,
                              DecodeStart start)
      : problem_(problem), schedule_(schedule), cta_(cta), sequence_(start.sequence) {
    const int steps = schedule.steps_for(DecodeSequence::of(problem, sequence_).blocks());
    const uint64_t skipped = cta * schedule.cta_steps - start.first_step;
    tile_ = skipped / steps, step_ = skipped - int64_t{tile_} * steps;
    tile_start_ = start.first_step + int64_t{tile_} * steps;
    if (const int each = split_steps(steps)) step_ = ceil_div(step_, each) * each;
    leave_if_done(steps);
  }

  // Its `count` is 0 if there is none. `next_busy(sequence)` gives the first with work from there
  // on.
  template <class NextBusy>
  FMHA_HOST_DEVICE DecodeSplit next(NextBusy next_busy) {
    const int64_t share = schedule_.cta_steps;
    const int64_t room = min((cta_ + 1) * share, schedule_.total_steps) - tile_start_;
    if (step_ >= room) return {};
    if (tile_ == problem_.key_heads >> schedule_.head_bits)
      tile_ = 0, sequence_ = next_busy(sequence_ + 1);
    const DecodeSequence work = DecodeSequence::of(problem_, sequence_);
    const int steps = schedule_.steps_for(work.blocks()), end = min<int64_t>(steps, room);
    const int before = max<int64_t>(cta_ * share - tile_start_, 0);  // In other CTAs' ranges.
    const int width = min<int64_t>(share, steps);
    DecodeSplit split = {sequence_, problem_.element_of(sequence_), tile_ << schedule_.head_bits,
                         work};
    split.first_cta = cta_ - ceil_div(before, width);
    // A tile of n splits leaves n - 2 CTAs with no start of their own, and takes their room.
    split.first_partial = split.first_cta * schedule_.cta_splits;
    if (const int each = split_steps(steps)) {
      if (before == 0 && steps <= room) split.first_partial += schedule_.cta_splits / 2;
      split.steps = {step_, min(step_ + each, steps)};
      split.index = step_ / each, split.count = ceil_div(steps, each);
      split.finished = split.steps.end >= end ? split.index + 1 - ceil_div(before, each) : 0;
    } else {
      split.steps = {step_, end};
      split.index = cta_ - split.first_cta, split.finished = 1;
      split.count = split.index + 1 + ceil_div(steps - end, width);
    }
    step_ = split.steps.end;
    leave_if_done(steps);
    return split;
  }

 private:
  // 0 if the CTAs' ranges cut the tile.
  FMHA_HOST_DEVICE int split_steps(int steps) const {
    if (problem_.reproducible) return Schedule::fixed_split_steps(steps);
    return steps <= Schedule::kMaxUnsplitSteps ? steps : 0;
  }

  FMHA_HOST_DEVICE void leave_if_done(int steps) {
    if (step_ >= steps) step_ = 0, tile_start_ += steps, ++tile_;
  }

  const ForwardProblem& problem_;
  const Schedule& schedule_;
  const int cta_;
  int sequence_, tile_, step_;
  int64_t tile_start_;
};

}  // namespace fmha
