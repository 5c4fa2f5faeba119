// How the decode kernel shares a batch among its CTAs, without a plan kernel (stream-K).
//
// A tile is all query rows of one sequence and a few KV heads, and takes its keys in steps of one
// pipeline stage. The steps of all tiles are numbered through the batch, and each CTA takes an
// equal range. Where a range ends inside a tile, the tile has KV splits, and whichever CTA finishes
// last combines them. A reproducible tile is cut at places of its own, and a CTA takes the splits
// that start in its range.
//
// A small step's time is mostly that of the instructions before its first load and after its last,
// which one warp runs from a cold cache. So all of this is in 32 bits, and the host does what it
// can.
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
  int first_query, queries;  // It has no queries if another kernel takes it.
  Range keys;                // Those that its rows see. They end with its last.

  FMHA_HOST_DEVICE int blocks() const {
    return ceil_div<uint32_t>(keys.end - keys.begin, kDecodeBlockKeys);
  }
};

// The sequences of one launch, whose steps can be counted in 30 bits.
struct DecodeBatch {
  Range sequences;
  int left, right;  // The window.
  FastDivmod group_heads, num_ctas;

  static int max_sequences(const ForwardProblem& problem) {
    return (1 << 30) / (int64_t{problem.key_heads} * ceil_div(problem.keys, kDecodeBlockKeys));
  }

  static DecodeBatch of(const ForwardProblem& problem, Range sequences, int num_ctas) {
    const auto side = [](int64_t keys) { return static_cast<int>(min<int64_t>(keys, kMaxTokens)); };
    return {sequences, side(problem.window.left), side(problem.window.right),
            FastDivmod(problem.group_heads), FastDivmod(num_ctas)};
  }

  FMHA_HOST_DEVICE DecodeSequence at(const ForwardProblem& problem, int sequence) const {
    Span span = {0, problem.queries, 0, clamp(problem.pages.lengths[sequence], 0, problem.keys)};
    if (problem.query_offsets.values) {
      const auto [element, index] = problem.sequences.divmod(sequence);
      span.first_query = problem.query_offsets.at(element, index);
      span.queries = problem.query_offsets.at(element, index + 1) - span.first_query;
    }
    if (!problem.is_for_decode_kernel(span)) return {};
    return {span.first_query, span.queries, {max(span.keys - span.queries - left, 0), span.keys}};
  }

  // It may reach below 0.
  FMHA_HOST_DEVICE Range keys_of(const DecodeSequence& work, int token) const {
    const int position = work.keys.end - work.queries + token;
    return {position - left, min(position + right + 1, work.keys.end)};
  }
};

// Over all sequences.
struct DecodeSurvey {
  int blocks, longest, queries;
};

// Consecutive steps of one tile, which one CTA takes.
struct alignas(16) DecodeSplit {
  DecodeSequence work;
  Range keys;
  int element, first_head;
  int index, count;   // Among its tile's.
  int first_cta;      // The one in whose range the tile starts.
  int first_partial;  // The tile's, in scratch.
  int finished;       // How many of the tile's splits the CTA reports after this one.
  int first_row;      // Of the query and the output.
};

// `kStageBlocks` blocks of 16 keys fill a stage, and `kTeams` teams work on it.
template <int kStageBlocks, int kTeams, int kBlockBytes>
struct alignas(16) DecodeSchedule {
  // Combining takes about as long as this many steps, so shorter tiles are never split.
  static constexpr int kMaxUnsplitSteps = 2;
  static constexpr int kStageKeys = kStageBlocks * kDecodeBlockKeys;

  int head_bits;   // A tile has 2^head_bits KV heads.
  int split_rows;  // Of scratch, for one KV split of one head.
  int cta_splits;  // For which each CTA has scratch.
  int cta_steps, total_steps;

  static FMHA_HOST_DEVICE int row_bits_for(int rows) {
    return (rows > kDecodeTeamRows) + (rows > 2 * kDecodeTeamRows);
  }

  static FMHA_HOST_DEVICE int fixed_split_steps(uint32_t steps) {
    return max<int>(ceil_div<uint32_t>(steps, DecodeScratch::kMaxFixedSplits),
                    ceil_div(+DecodeScratch::kMinFixedKeys, +kStageKeys));
  }

  FMHA_HOST_DEVICE int step_keys() const { return kStageKeys >> head_bits; }
  FMHA_HOST_DEVICE int steps_for(int blocks) const {
    return ceil_div<uint32_t>(blocks << head_bits, kStageBlocks);
  }

  // All but the steps.
  static FMHA_HOST_DEVICE DecodeSchedule of(const ForwardProblem& problem, const DecodeBatch& batch,
                                            const DecodeSurvey& survey, int scratch_rows) {
    DecodeSchedule schedule = {
        0, survey.queries * problem.group_heads,
        DecodeScratch::cta_splits(survey.longest * kDecodeBlockKeys, problem.reproducible)};
    const int cta_blocks = batch.num_ctas.divmod(survey.blocks * problem.key_heads).quotient;
    // More heads would change the order of the additions.
    if (problem.reproducible || cta_blocks < 16 * kStageBlocks) return schedule;
    // Tiles of several heads are fewer, and read more of a page at once. That is worth splitting
    // them only where one head has less than two cache lines.
    const int longest =
        (kBlockBytes < kDecodeBlockKeys * 512 ? 4 * cta_blocks : cta_blocks + cta_blocks / 8);
    const int most =
        min(problem.key_heads & -problem.key_heads, kTeams >> row_bits_for(schedule.split_rows));
#pragma unroll 1
    for (int heads = 2; heads <= most && survey.longest * heads <= longest &&
                        schedule.rows_of(batch.num_ctas.value()) * 2 <= scratch_rows;
         heads *= 2)
      ++schedule.head_bits;
    return schedule;
  }

  FMHA_HOST_DEVICE void share_out(const ForwardProblem& problem, const DecodeBatch& batch,
                                  int steps, int longest_blocks, int scratch_rows) {
    int ctas = batch.num_ctas.value();
    total_steps = steps, cta_steps = batch.num_ctas.divmod(steps + ctas - 1).quotient;
    if (rows_of(ctas) > scratch_rows)
      ctas = max(scratch_rows / rows_of(1), 1), cta_steps = ceil_div(steps, ctas);
    if (problem.reproducible) return;
    const int longest = steps_for(longest_blocks);
    // One CTA reads all partials of a tile, which must not take longer than its steps did.
    const float partial_steps =
        (split_rows * problem.value_size << head_bits) * (4.f / (kStageBlocks * kBlockBytes));
#pragma unroll 1
    while (1.f * cta_steps * cta_steps < longest * partial_steps) cta_steps += (cta_steps + 3) / 4;
    // A few SMs less still fill the memory's queues. If that cuts like tiles evenly, it pays.
    if (cta_steps > 8 && steps % longest == 0) {
      const int tiles = steps / longest;
      const int even =
          tiles > ctas ? ceil_div(tiles, ctas) * longest : ceil_div(longest, ctas / tiles);
      if (even <= cta_steps + cta_steps / 8) cta_steps = max(even, cta_steps);
    }
  }

 private:
  FMHA_HOST_DEVICE int rows_of(int ctas) const {
    return ctas * cta_splits * split_rows << head_bits;
  }
};

// Where a CTA's range starts.
struct alignas(16) DecodeStart {
  DecodeSequence work;
  int sequence, skipped;  // The sequence's steps before it.
};

// A CTA's way through its splits.
template <class Schedule>
class DecodeWalk {
 public:
  // The range must not be empty. It starts before the first split.
  FMHA_HOST_DEVICE DecodeWalk(const ForwardProblem& problem, const Schedule& schedule, int cta,
                              const DecodeStart& start)
      : problem_(problem), schedule_(schedule), cta_(cta) {
    enter(start.sequence, start.work);
    tile_ = static_cast<uint32_t>(start.skipped) / steps_;
    before_ = own_.end = start.skipped - tile_ * steps_;
    room_ = before_ + min(schedule.cta_steps, schedule.total_steps - cta * schedule.cta_steps);
    if (before_ > 0 && fixed_steps_ > 0)
      own_.end = ceil_div<uint32_t>(before_, fixed_steps_) * fixed_steps_;
  }

  // Returns false at the end. `enter_next(first)` calls `enter` for the next sequence with work.
  template <class EnterNext>
  FMHA_HOST_DEVICE bool advance(EnterNext enter_next) {
    if (own_.end >= steps_) own_.end = 0, before_ = 0, room_ -= steps_, ++tile_;
    if (own_.end >= room_) return false;
    if (tile_ == problem_.key_heads >> schedule_.head_bits) tile_ = 0, enter_next(sequence_ + 1);
    own_ = {own_.end, min(steps_, fixed_steps_ > 0 ? own_.end + fixed_steps_ : room_)};
    return true;
  }

  FMHA_HOST_DEVICE void enter(int sequence, const DecodeSequence& work) {
    sequence_ = sequence, work_ = work, steps_ = schedule_.steps_for(work.blocks());
    fixed_steps_ = problem_.reproducible                  ? Schedule::fixed_split_steps(steps_)
                   : steps_ <= Schedule::kMaxUnsplitSteps ? steps_
                                                          : 0;
  }

  FMHA_HOST_DEVICE int sequence() const { return sequence_; }
  FMHA_HOST_DEVICE int first_head() const { return tile_ << schedule_.head_bits; }
  FMHA_HOST_DEVICE Range keys() const {
    const int step_keys = schedule_.step_keys();
    return {work_.keys.begin + own_.begin * step_keys,
            min(work_.keys.begin + own_.end * step_keys, work_.keys.end)};
  }

  // What the loads do not need.
  FMHA_HOST_DEVICE DecodeSplit describe() const {
    const int element = problem_.element_of(sequence_);
    DecodeSplit split = {work_, keys(), element, first_head(), 0, 1};
    split.first_row =
        problem_.row_index(element, work_.first_query, first_head() * problem_.group_heads);
    if (own_.begin == 0 && own_.end == steps_) return split;
    const auto covering = [](uint32_t steps, uint32_t each) -> int {
      return ceil_div(steps, each);
    };
    split.first_cta = cta_ - covering(before_, schedule_.cta_steps);
    // A tile of n splits leaves n - 2 CTAs with no start of their own, and takes their room.
    split.first_partial = split.first_cta * schedule_.cta_splits;
    if (fixed_steps_ == 0) {
      split.index = cta_ - split.first_cta, split.finished = 1;
      split.count = split.index + 1 + covering(steps_ - own_.end, schedule_.cta_steps);
      return split;
    }
    if (before_ == 0 && steps_ <= room_) split.first_partial += schedule_.cta_splits / 2;
    split.index = covering(own_.begin, fixed_steps_), split.count = covering(steps_, fixed_steps_);
    if (own_.end >= min(steps_, room_))
      split.finished = split.index + 1 - covering(before_, fixed_steps_);
    return split;
  }

 private:
  const ForwardProblem& problem_;
  const Schedule& schedule_;
  const int cta_;
  int sequence_, tile_;
  DecodeSequence work_;
  // These count the tile's steps.
  int steps_, fixed_steps_;  // The second is a split's, or 0 if the CTAs' ranges cut the tile.
  int before_, room_;        // Where the CTA's range starts and ends.
  Range own_;
};

}  // namespace fmha
