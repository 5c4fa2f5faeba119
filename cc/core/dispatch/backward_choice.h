// Decides how finely a backward pass is cut, and how its query sums start.
#pragma once

#include <cmath>

#include "core/problem/backward_problem.h"
#include "core/scheduler/tile_order.h"

namespace fmha {

// Estimates a pass's time in steps, each a block of queries against a tile of keys.
class BackwardEstimate {
 public:
  BackwardEstimate(const ForwardProblem& problem, int block_queries, int tile_keys, int residents)
      : group_heads_(problem.group_heads),
        blocks_(divide_rounding_up(problem.queries, block_queries)),
        residents_(residents) {
    constexpr int kSampledTiles = 8;
    const Visibility visibility = problem.assumed_visibility().transposed();
    const int ranks = divide_rounding_up(problem.keys, tile_keys);
    const int samples = smaller(ranks, kSampledTiles);
    for (int sample = 0; sample < samples; ++sample) {
      const int rank = static_cast<int>(int64_t{ranks - 1} * sample / larger(samples - 1, 1));
      const Range seen = visibility.keys_of_any({rank * tile_keys, (rank + 1) * tile_keys});
      const int blocks =
          seen.empty() ? 0
                       : divide_rounding_up(seen.end, block_queries) - seen.begin / block_queries;
      longest_ = larger(longest_, blocks), mean_ += double(blocks) / samples;
    }
    whole_tiles_ = double(problem.batch) * problem.key_heads * ranks;
  }

  int blocks() const { return blocks_; }
  double tiles_with(Splits splits) const { return whole_tiles_ * splits.parts(); }

  double steps_with(Splits splits) const {
    // Loading a tile and storing its gradients, and then adding up a wave's parts.
    constexpr double kTileSteps = 2, kPartSteps = 1.5;
    const double tiles = tiles_with(splits), heads = group_heads_ / splits.heads;
    const double mean = heads * mean_ / splits.tokens + kTileSteps;
    const double longest =
        heads * smaller(longest_, divide_rounding_up(blocks_, splits.tokens)) + kTileSteps;
    double steps = estimate_makespan(tiles, mean, longest, residents_);
    // Shares of tokens are not ranked, so a long one may start last.
    if (splits.tokens > 1 && tiles > residents_) {
      steps = larger(steps, tiles / residents_ * mean + longest - mean);
    }
    return steps + (splits.parts() > 1) * kPartSteps * tiles / residents_;
  }

 private:
  int group_heads_, blocks_, residents_, longest_ = 0;
  double mean_ = 0, whole_tiles_;
};

inline Splits choose_splits(const BackwardProblem& problem, int block_queries, int tile_keys,
                            int residents) {
  const ForwardProblem& forward = problem.forward;
  Splits best;
  for (int heads = 2; heads <= smaller(forward.group_heads, problem.most_parts); ++heads) {
    if (forward.group_heads % heads == 0) best.heads = heads;
  }
  // Turns go by heads alone, and the order of the sums should not depend on the GPU.
  if (forward.reproducible || problem.most_parts == 1) return best;

  // Where tiles may be far less equal than they seem, more of them balance better.
  const int most_heads = best.heads, fewest_heads = forward.has_known_work() ? 1 : most_heads;
  const BackwardEstimate estimate(forward, block_queries, tile_keys, residents);
  double best_steps = INFINITY;
  for (int heads = fewest_heads; heads <= most_heads; ++heads) {
    if (forward.group_heads % heads != 0) continue;
    const int most_tokens = smaller(problem.most_parts / heads, estimate.blocks());
    for (int tokens = 1; tokens <= most_tokens; ++tokens) {
      // Shares of unknown work may be empty, so they only take multiprocessors that would be idle.
      if (tokens > 1 && !forward.has_known_work() &&
          estimate.tiles_with({heads, tokens}) > residents)
        break;
      const double steps = estimate.steps_with({heads, tokens});
      if (steps < best_steps) best = {heads, tokens}, best_steps = steps;
    }
  }
  return best;
}

// On Hopper, waiting for the tile that overwrites the sums costs two trips to L2 at a pass's end.
// Clearing a few takes less.
inline bool clearing_sums_pays(const BackwardProblem& problem, int tile_keys, int multiprocessors) {
  constexpr int kMostChunks = 3;  // For each multiprocessor.
  const ForwardProblem& forward = problem.forward;
  const int64_t chunks = problem.band_index(forward.batch, 0, 0) * problem.scratch.band_chunks;
  return !forward.reproducible && forward.keys > tile_keys &&
         chunks <= int64_t{kMostChunks} * multiprocessors;
}

}  // namespace fmha
