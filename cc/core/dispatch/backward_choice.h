// Backward heuristics: how finely the pass is split, and whether dq_accum is cleared first.
#pragma once

#include <cmath>

#include "core/problem/backward_problem.h"
#include "core/scheduler/tile_order.h"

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

  double steps_with(Splits splits) const {
    // In steps: loading a tile and storing dK and dV, and reducing a wave's partials.
    constexpr double kTileSteps = 2, kPartSteps = 1.5;
    const double tiles = tiles_with(splits), heads = group_heads_ / splits.heads;
    const double mean = heads * mean_ / splits.tokens + kTileSteps;
    const double longest = heads * min(longest_, ceil_div(blocks_, splits.tokens)) + kTileSteps;
    double steps = estimate_makespan(tiles, mean, longest, num_ctas_);
    // Token splits are not ordered longest first, so a long one may start last.
    if (splits.tokens > 1 && tiles > num_ctas_) {
      steps = max(steps, tiles / num_ctas_ * mean + longest - mean);
    }
    return steps + (splits.parts() > 1) * kPartSteps * tiles / num_ctas_;
  }

 private:
  int group_heads_, blocks_, num_ctas_, longest_ = 0;
  double mean_ = 0, whole_tiles_;
};

inline Splits choose_splits(const BackwardProblem& problem, int block_m, int block_n, int num_ctas,
                            bool splits_all_heads = false) {
  const ForwardProblem& forward = problem.forward;
  Splits best;
  for (int heads = 2; heads <= min(forward.group_heads, problem.max_partials); ++heads) {
    if (forward.group_heads % heads == 0) best.heads = heads;
  }
  // Tickets allow only head splits, and the order of additions should not depend on the GPU.
  if (forward.reproducible || problem.max_partials == 1) return best;

  // Where tiles may be far less equal than they seem, more of them balance better.
  const int max_heads = best.heads;
  const int min_heads = forward.has_known_work() && !splits_all_heads ? 1 : max_heads;
  const BackwardEstimate estimate(forward, block_m, block_n, num_ctas);
  double best_steps = INFINITY;
  for (int heads = min_heads; heads <= max_heads; ++heads) {
    if (forward.group_heads % heads != 0) continue;
    const int max_tokens = min(problem.max_partials / heads, estimate.blocks());
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      // Token splits of unknown work may be empty, so they only take SMs that would be idle.
      if (tokens > 1 && !forward.has_known_work() &&
          estimate.tiles_with({heads, tokens}) > num_ctas)
        break;
      const double steps = estimate.steps_with({heads, tokens});
      if (steps < best_steps) best = {heads, tokens}, best_steps = steps;
    }
  }
  return best;
}

// On Hopper, waiting for the tile that overwrites dq_accum costs two trips to L2 at a pass's end.
// Clearing a few chunks takes less.
inline bool clearing_dq_accum_pays(const BackwardProblem& problem, int block_n, int num_sms) {
  constexpr int kMaxChunks = 3;  // For each SM.
  const ForwardProblem& forward = problem.forward;
  const int64_t chunks =
      problem.q_block_index(forward.batch, 0, 0) * problem.scratch.chunks_per_q_block;
  return !forward.reproducible && forward.keys > block_n && chunks <= int64_t{kMaxChunks} * num_sms;
}

}  // namespace fmha
