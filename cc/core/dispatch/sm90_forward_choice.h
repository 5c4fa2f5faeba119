// Picks the forward kernel that should finish a problem first.
#pragma once

#include <cmath>

#include "core/dispatch/sm90_forward_variants.h"
#include "core/scheduler/forward_tile.h"

namespace fmha {

// In arbitrary units. It counts what a variant's tiles really compute, padding and hidden parts of
// blocks included, and the multiprocessors that the last wave leaves idle.
inline double estimate_forward_time(const ForwardProblem& problem,
                                    const Sm90ForwardVariant& variant, int num_sms) {
  // Starting and storing a tile takes about as long as this many keys.
  constexpr int kTileOverheadKeys = 112;
  constexpr int kSampledTiles = 8;

  const DenseTileScheduler scheduler = make_dense_scheduler(problem, variant.wg_tiles, num_sms);
  const Visibility visibility = problem.assumed_visibility();
  const int pack_tiles = ceil_div(problem.queries, scheduler.tile_tokens);
  const int samples = min(pack_tiles, kSampledTiles);
  const int tiles = scheduler.order.tile_count();
  // All but a multiprocessor's first tile can start with half a block.
  const int step = variant.block_n / (tiles > num_sms ? 2 : 1);
  const auto keys_at = [&](int rank) {
    const int first = scheduler.first_token + rank * scheduler.token_step;
    const Range keys = visibility.keys_of_any({first, first + scheduler.tile_tokens});
    return kTileOverheadKeys + double(KeyBlocks::covering(keys, step).count) * step;
  };
  double mean = 0, longest = keys_at(0);
  for (int sample = 0; sample < samples; ++sample) {
    const double keys = keys_at(int64_t{pack_tiles} * (2 * sample + 1) / (2 * samples));
    mean += keys / samples, longest = max(longest, keys);
  }
  return estimate_makespan(tiles, mean, longest, num_sms) * variant.wg_tiles *
         (variant.head_size + variant.value_size) / variant.speed;
}

// The plan evens out the waves, so only the rows that a sequence's tiles compute are left to count.
// With offsets the host cannot know them: any sequence may be a long prompt.
inline double estimate_planned_time(const ForwardProblem& problem,
                                    const Sm90ForwardVariant& variant) {
  const PackGQA pack_gqa =
      PackGQA::of(problem.queries, problem.group_heads, variant.wg_tiles, false);
  const double tiles =
      double(pack_gqa.packs_per_key_head.value()) * ceil_div(problem.queries, pack_gqa.tile_tokens);
  return tiles * variant.wg_tiles * (variant.head_size + variant.value_size) / variant.speed;
}

// The portable kernels do the rest, on Hopper too.
inline bool suits_hopper(const ForwardProblem& problem) {
  if (problem.is_mla) {
    // Up to 16 rows are bound by memory, and a slab would be mostly padding.
    return !is_8_bit(problem.key_type) &&
           int64_t{problem.typical_queries()} * problem.group_heads > 16;
  }
  if (!is_8_bit(problem.query_type)) return !is_8_bit(problem.key_type);
  const ScoreOptions& options = problem.options;
  // Shared memory holds the totals of small heads, and few keys never need any.
  const bool has_o_accum = max(problem.head_size, problem.value_size) <= 128 ||
                           problem.keys <= ForwardProblem::kMaxKeysWithoutOAccum ||
                           problem.o_accum_slots > 0;
  return has_o_accum && options.rows && !options.bias.values && !options.slopes &&
         !options.dropout.seeds;
}

inline bool takes_types_and_options(const Sm90ForwardVariant& variant,
                                    const ForwardProblem& problem) {
  if (is_8_bit(variant.product_type) || is_8_bit(problem.query_type)) {
    return variant.product_type == problem.query_type;
  }
  return serves(variant.scores, problem.options.kind());
}

// Returns the best of `candidates`, or null if none takes the head sizes. `variant_of` gives a
// candidate's variant.
template <class Candidates, class VariantOf>
auto choose_forward(const ForwardProblem& problem, int num_sms, const Candidates& candidates,
                    VariantOf variant_of) {
  decltype(&candidates[0]) best = nullptr;
  double best_time = INFINITY;
  for (const auto& candidate : candidates) {
    const Sm90ForwardVariant& variant = variant_of(candidate);
    if (variant.is_planned != problem.is_planned || variant.is_mla() != problem.is_mla) continue;
    if (!takes_types_and_options(variant, problem)) continue;
    if (variant.head_size < problem.head_size || variant.value_size < problem.value_size) continue;
    if (problem.reproducible || is_8_bit(variant.product_type)) return &candidate;
    const double time = problem.is_planned ? estimate_planned_time(problem, variant)
                                           : estimate_forward_time(problem, variant, num_sms);
    if (time < best_time) best = &candidate, best_time = time;
  }
  return best;
}

}  // namespace fmha
