// Heuristics of the Hopper backward pass: its splits, whether dq_accum is cleared first, and how
// its three kernels share the SMs.
#pragma once

#include "core/dispatch/backward_choice.h"
#include "core/dispatch/sm90_backward_variants.h"
#include "core/problem/dkv_partials.h"

namespace fmha {

// Unequal tiles start one after another, so between two visits to an M block the GPU reads as many
// others as a tile has steps. Their Q, dO and dq_accum must stay in L2, or memory is the limit.
inline HeadSplits head_splits_for_l2(const BackwardProblem& problem, int block_m, int block_n) {
  constexpr double kL2Bytes = 20 << 20;
  const ForwardProblem& forward = problem.forward;
  const DkvPartials partials = {problem};
  if (has_equal_tiles(forward) || !forward.is_dense() || forward.options.has_row_masks ||
      problem.partials_words < partials.sums_words() + partials.semaphore_count() ||
      problem.key_rows() > kMaxDkvPartialRows)
    return {};
  const double bytes = BackwardEstimate(forward, block_m, block_n, 1).mean_blocks() * block_m *
                       forward.group_heads * (6 * forward.head_size + 2 * forward.value_size);
  const int fewest = min<double>(std::ceil(bytes / kL2Bytes), forward.group_heads);
  return {max(fewest, 1), fewest > 1};
}

// Waiting for the tile that overwrites dq_accum costs two trips to L2 at a pass's end.
// Clearing a few chunks takes less.
inline bool clearing_dq_accum_pays(const BackwardProblem& problem, int block_n, int num_sms) {
  constexpr int kMaxChunks = 3;  // For each SM.
  const ForwardProblem& forward = problem.forward;
  const int64_t chunks =
      problem.q_block_index(forward.batch, 0, 0) * problem.scratch.chunks_per_q_block;
  return !forward.reproducible && forward.keys > block_n && chunks <= int64_t{kMaxChunks} * num_sms;
}

// Whole GQA groups that divide the query heads, with rows long enough to be read efficiently.
inline int overlap_range_heads(const ForwardProblem& problem) {
  constexpr int kRowElements = 512;
  int groups = 1;
  while (groups < problem.key_heads &&
         (problem.key_heads % groups != 0 ||
          groups * problem.group_heads * problem.value_size < kRowElements))
    ++groups;
  return groups * problem.group_heads;
}

inline bool overlap_pays(const BackwardProblem& problem, int num_sms) {
  constexpr int kMinQBlocks = 12;  // For each SM, to repay clearing the counters.
  constexpr int kMinRanges = 4;    // The first and the last do not overlap.
  const ForwardProblem& forward = problem.forward;
  // The counters take the scratch's spare word of each q_block.
  return forward.has_known_work() && forward.out_type != DataType::kFloat32 &&
         problem.scratch.q_blocks_per_head > 2 &&
         problem.q_block_index(forward.batch, 0, 0) >= int64_t{kMinQBlocks} * num_sms &&
         forward.batch * (forward.query_heads / overlap_range_heads(forward)) >= kMinRanges;
}

// As many as the postprocess kernel keeps busy. It does the rest when the main kernel has ended.
inline int postprocess_sms(const BackwardProblem& problem, int block_m, int block_n, int num_sms) {
  constexpr double kKeysPerRow =
      55;  // Converting a row of dQ takes as long as attending to so many.
  const ForwardProblem& forward = problem.forward;
  const BackwardEstimate estimate(forward, block_m, block_n, num_sms);
  const double keys_per_row = estimate.mean_blocks() * forward.keys / estimate.blocks();
  return min<int>(num_sms * kKeysPerRow / (kKeysPerRow + keys_per_row), num_sms / 4);
}

inline PassOverlap make_overlap(const BackwardProblem& problem, int block_n, int num_sms) {
  const ForwardProblem& forward = problem.forward;
  const int heads = overlap_range_heads(forward), groups = heads / forward.group_heads;
  const int ranges = forward.batch * (forward.query_heads / heads);
  const int tiles = groups * problem.splits.columns() * ceil_div(forward.keys, block_n);
  const LastWave& last_wave = problem.splits.last_wave;
  int* const counters = problem.scratch.tile_counter + 1;
  return {ceil_div(num_sms, 2),
          FastDivmod(heads),
          heads * problem.scratch.q_blocks_per_head,
          tiles * Sm90BackwardVariant::kWriters,
          last_wave.parts > 1 ? last_wave.first_tile / tiles : ranges - 1,
          counters,
          counters + ranges};
}

// Fills in what the launch decides, and returns how many SMs the main kernel gets.
inline int plan_sm90_backward(BackwardProblem& problem, const Sm90BackwardVariant& variant,
                              int num_sms, bool has_sm_margin = false) {
  const int block_m = variant.block_m, block_n = variant.block_n();
  // Kernels with a row table lack the waits. The postprocess kernel would take the margin's SMs.
  const bool overlaps =
      !variant.always_has(kRowTable) && !has_sm_margin && overlap_pays(problem, num_sms);
  const int main_sms =
      num_sms - (overlaps ? postprocess_sms(problem, block_m, block_n, num_sms) : 0);
  problem.splits = choose_splits(problem, block_m, block_n, main_sms,
                                 head_splits_for_l2(problem, block_m, block_n));
  problem.clears_dq_accum = clearing_dq_accum_pays(problem, block_n, num_sms);
  if (overlaps) problem.overlap = make_overlap(problem, block_n, num_sms);
  return main_sms;
}

}  // namespace fmha
