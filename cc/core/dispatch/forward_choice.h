// Forward heuristics: picks the kernel variant that should finish a problem first.
#pragma once

#include <cmath>
#include <vector>

#include "core/dispatch/sm80_variants.h"
#include "core/dispatch/sm90_forward_variants.h"
#include "core/scheduler/forward_tile.h"

namespace fmha {

// In arbitrary units. It counts what a variant's tiles really compute, padding and hidden parts of
// blocks included, and the SMs that the last wave leaves idle.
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
  // All but an SM's first tile can start with half a block.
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
// With varlen the host cannot know them: any sequence may be a long prompt.
inline double estimate_planned_time(const ForwardProblem& problem,
                                    const Sm90ForwardVariant& variant) {
  const PackGQA pack_gqa =
      variant.packs_gqa()
          ? PackGQA::of(problem.queries, problem.group_heads, variant.wg_tiles, false)
          : PackGQA::unpacked(problem.group_heads, variant.wg_tiles);
  const double tiles =
      double(pack_gqa.packs_per_key_head.value()) * ceil_div(problem.queries, pack_gqa.tile_tokens);
  return tiles * variant.wg_tiles * (variant.head_size + variant.value_size) / variant.speed;
}

// Whether a typical sequence has so few rows. Those that the decode kernel leaves have more.
inline bool has_at_most(int rows, const ForwardProblem& problem) {
  return problem.max_decode_queries == 0 &&
         int64_t{problem.typical_queries()} * problem.group_heads <= rows;
}

// Each of these gets its family's variants that serve the problem, in the table's order. Null
// leaves the problem to the next family.

inline const Variant* choose_sm90_forward(const ForwardProblem& problem,
                                          const std::vector<const Variant*>& candidates,
                                          int num_sms) {
  // Up to 16 rows of MLA are bound by memory, and a warpgroup's tile would be mostly padding.
  if (problem.is_mla && has_at_most(16, problem)) return nullptr;
  if (is_8_bit(problem.query_type)) {
    // Shared memory holds the `o_accum` of small heads, and few keys never need one.
    const bool has_o_accum = max(problem.head_size, problem.value_size) <= 128 ||
                             problem.keys <= ForwardProblem::kMaxKeysWithoutOAccum ||
                             problem.o_accum_slots > 0;
    return has_o_accum ? candidates.front() : nullptr;
  }
  // Nothing tells how scattered a mask's blocks are, and lists make that cost nothing.
  for (const Variant* candidate : candidates) {
    if (candidate->always_has(kBlockLists)) return candidate;
  }
  // ALiBi's own kernel rounds an attempt otherwise than an update, which whole warps choose
  // between.
  if (problem.row_max_slack > 0 && candidates.front()->always_has(kAlibi))
    return candidates[candidates.size() > 1];
  if (problem.reproducible) return candidates.front();
  const auto time = [&](const Variant* candidate) {
    const auto& variant = static_cast<const Sm90ForwardVariant&>(*candidate);
    return problem.is_planned ? estimate_planned_time(problem, variant)
                              : estimate_forward_time(problem, variant, num_sms);
  };
  const Variant* best = nullptr;
  double best_time = INFINITY;
  for (const Variant* candidate : candidates) {
    if (const double own = time(candidate); own < best_time) best = candidate, best_time = own;
  }
  return best;
}

inline const Variant* choose_sm80_forward(const ForwardProblem& problem,
                                          const std::vector<const Variant*>& candidates, int) {
  // The rest of a batch must not decide a reproducible sequence's kernel.
  const bool has_few_rows = !problem.reproducible && has_at_most(32, problem);
  for (const Variant* candidate : candidates) {
    const auto shape = static_cast<const Sm80ForwardVariant*>(candidate)->shape;
    if (shape != Sm80ForwardVariant::Shape::kNarrow || has_few_rows) return candidate;
  }
  return candidates.front();
}

}  // namespace fmha
