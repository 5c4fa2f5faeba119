// Backward heuristics: how finely a pass is split.
#pragma once

#include <cmath>

#include "core/problem/backward_problem.h"
#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha {

// Estimates a pass's time in steps, each an M block of queries against a tile of keys.
class BackwardEstimate {
 public:
  BackwardEstimate(const ForwardProblem& problem, int block_m, int block_n, int num_ctas)
      : group_heads_(problem.group_heads),
        blocks_(ceil_div(problem.queries, block_m)),
        num_ctas_(num_ctas) {
    constexpr int kSampledTiles = 8;
    const Visibility visibility = problem.assumed_visibility().transposed();
    const int ranks = ceil_div(problem.keys, block_n);
    const int samples = min(ranks, kSampledTiles);
    for (int sample = 0; sample < samples; ++sample) {
      const int rank = static_cast<int>(int64_t{ranks - 1} * sample / max(samples - 1, 1));
      const Range seen = visibility.keys_of_any({rank * block_n, (rank + 1) * block_n});
      const int blocks = seen.empty() ? 0 : ceil_div(seen.end, block_m) - seen.begin / block_m;
      longest_ = max(longest_, blocks), mean_ += double(blocks) / samples;
    }
    whole_tiles_ = double(problem.batch) * problem.key_heads * ranks;
  }

  int blocks() const { return blocks_; }
  double tiles_with(Splits splits) const { return whole_tiles_ * splits.parts(); }

  int longest_blocks() const { return longest_; }
  double mean_blocks() const { return mean_; }

  double steps_with(LastWave last_wave) const {
    const double parts = (whole_tiles_ - last_wave.first_tile) * last_wave.parts;
    const auto steps_of = [&](int blocks) { return double(group_heads_) * blocks + kTileSteps; };
    return last_wave.first_tile / num_ctas_ * (group_heads_ * mean_ + kTileSteps) +
           std::ceil(parts / num_ctas_) * steps_of(ceil_div(longest_, last_wave.parts)) +
           kPartSteps * parts / num_ctas_;
  }

  double steps_with(Splits splits) const {
    const double tiles = tiles_with(splits), heads = group_heads_ / splits.heads;
    const double mean = heads * mean_ / splits.tokens + kTileSteps;
    const double longest = heads * min(longest_, ceil_div(blocks_, splits.tokens)) + kTileSteps;
    double steps = estimate_makespan(tiles, mean, longest, num_ctas_);
    // Even in that order, unequal tiles end about a tenth of the longest apart.
    if (tiles > num_ctas_) steps = max(steps, tiles / num_ctas_ * mean + 0.2 * (longest - mean));
    // Token splits are not ordered longest first, so a long one may start last.
    if (splits.tokens > 1 && tiles > num_ctas_) {
      steps = max(steps, tiles / num_ctas_ * mean + longest - mean);
    }
    return steps + (splits.parts() > 1) * kPartSteps * tiles / num_ctas_;
  }

 private:
  // In steps: loading a tile and storing dK and dV, and reducing a wave's partials.
  static constexpr double kTileSteps = 2, kPartSteps = 1.5;

  int group_heads_, blocks_, num_ctas_, longest_ = 0;
  double mean_ = 0, whole_tiles_;
};

// The best way to cut the last wave, if one takes fewer steps than `steps_to_beat`.
inline LastWave choose_last_wave(const BackwardProblem& problem, const BackwardEstimate& estimate,
                                 int block_n, int num_ctas, double steps_to_beat) {
  constexpr int kMaxParts = 32;  // One thread adds up a row's partials.
  const ForwardProblem& forward = problem.forward;
  // That also rules out a row table, whose tiles cannot be cut so.
  if (!forward.has_known_work() || !has_equal_tiles(forward) || problem.key_rows() > kMaxRows)
    return {};
  const int ranks = ceil_div(forward.keys, block_n);
  const int tiles = forward.batch * forward.key_heads * ranks;
  const int first_tile = tiles - tiles % num_ctas;
  if (first_tile == 0 || first_tile == tiles) return {};
  const int first_row = first_tile / ranks * forward.keys + first_tile % ranks * block_n;
  const int max_parts =
      min<int64_t>(problem.partials_words / (forward.head_size + forward.value_size) /
                       (problem.key_rows() - first_row),
                   min(estimate.longest_blocks(), kMaxParts));
  LastWave best;
  for (LastWave wave = {2, first_tile, first_row}; wave.parts <= max_parts; ++wave.parts) {
    const double steps = estimate.steps_with(wave);
    if (steps < steps_to_beat) best = wave, steps_to_beat = steps;
  }
  return best;
}

// The fewest head splits that a kernel wants, and whether it can sum their partials.
struct HeadSplits {
  int fewest = 1;
  bool are_summed = false;
};

inline Splits choose_splits(const BackwardProblem& problem, int block_m, int block_n, int num_ctas,
                            HeadSplits wanted = {}) {
  const ForwardProblem& forward = problem.forward;
  Splits best;
  for (int heads = 2; heads <= min(forward.group_heads, problem.max_partials); ++heads) {
    if (forward.group_heads % heads == 0) best.heads = heads;
  }
  // Tickets allow only head splits, and the order of additions should not depend on the GPU.
  if (forward.reproducible || problem.partials_words == 0) return best;

  const int max_heads = wanted.are_summed ? forward.group_heads : best.heads;
  // Where tiles may be far less equal than they seem, more of them balance better.
  const int min_heads = clamp(wanted.fewest, forward.has_known_work() ? 1 : best.heads, max_heads);
  const BackwardEstimate estimate(forward, block_m, block_n, num_ctas);
  double best_steps = INFINITY;
  for (int heads = min_heads; heads <= max_heads; ++heads) {
    if (forward.group_heads % heads != 0) continue;
    const int max_tokens = clamp(problem.max_partials / heads, 1, estimate.blocks());
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      // Token splits of unknown work may be empty, so they only take SMs that would be idle.
      if (tokens > 1 && !forward.has_known_work() &&
          estimate.tiles_with({heads, tokens}) > num_ctas)
        break;
      const Splits splits = {heads, tokens, {}, wanted.are_summed && tokens == 1};
      const double steps = estimate.steps_with(splits);
      if (steps < best_steps) best = splits, best_steps = steps;
    }
  }
  if (min_heads > 1) return best;
  const LastWave last_wave = choose_last_wave(problem, estimate, block_n, num_ctas, best_steps);
  return last_wave.parts > 1 ? Splits{1, 1, last_wave} : best;
}

}  // namespace fmha
