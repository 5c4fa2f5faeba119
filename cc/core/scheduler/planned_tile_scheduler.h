// The forward tile scheduler of varlen, paged, masked and split-KV calls, and of all portable ones.
// It sizes the KV splits of a plan, and numbers the plan's tiles.
#pragma once

#include "core/scheduler/pack_gqa.h"
#include "core/scheduler/split_kv_plan.h"

namespace fmha {

struct PlannedTileScheduler : PackGQA {
  static constexpr int kCandidates = 32;

  FastDivmod tile_divisor, block_n;
  int packs, num_ctas;
  PlanScratch scratch;

  static PlannedTileScheduler of(const ForwardProblem& problem, int wg_tiles, int block_n,
                                 int num_ctas, int wg_tile_rows = kWgTileRows) {
    return of(
        problem,
        PackGQA::of(problem.typical_queries(), problem.group_heads, wg_tiles, false, wg_tile_rows),
        block_n, num_ctas);
  }

  static PlannedTileScheduler of(const ForwardProblem& problem, const PackGQA& pack_gqa,
                                 int block_n, int num_ctas) {
    return {pack_gqa,
            FastDivmod(pack_gqa.tile_tokens),
            FastDivmod(block_n),
            problem.key_heads * pack_gqa.packs_per_key_head.value(),
            num_ctas,
            PlanScratch::of(problem)};
  }

  // The tiles of one pack and KV split.
  FMHA_HOST_DEVICE int ranks(const Span& span) const {
    return tile_divisor.divmod(span.queries + tile_tokens - 1).quotient;
  }

  // Ranks run from the longest tile to the shortest, as in the dense schedule.
  FMHA_HOST_DEVICE int first_token(const ForwardProblem& problem, const Span& span,
                                   int rank) const {
    // A block mask is mostly causal too, and tiles must not straddle its blocks.
    if (problem.options.mask.table) return (ranks(span) - 1 - rank) * tile_tokens;
    return problem.window.right < Window::kUnbounded ? span.queries - (rank + 1) * tile_tokens
                                                     : rank * tile_tokens;
  }

  // Idle sequences cost no tile: the combine kernel writes their zeros.
  FMHA_HOST_DEVICE bool is_idle(const Span& span, const Visibility& visibility) const {
    return span.queries <= tile_tokens && visibility.live_keys().empty();
  }

  // Whether some row may be split, idle or spare.
  bool needs_combine(const ForwardProblem& problem) const {
    return problem.parts > 0 || !problem.is_dense() || problem.queries <= tile_tokens;
  }

  // At least one, as in `KeyBlocks::covering`.
  FMHA_HOST_DEVICE int blocks_for(Range keys) const {
    return block_n.divmod(max(keys.end - keys.begin - 1, 0)).quotient + 1;
  }

  FMHA_HOST_DEVICE SequenceLoad load_of(const ForwardProblem& problem, int sequence,
                                        const Span& span) const {
    if (span.falls() || problem.is_for_decode_kernel(span)) return {};
    const Visibility visibility = problem.visibility(sequence, span);
    if (is_idle(span, visibility)) return {};
    const auto blocks_at = [&](int rank) {
      const int first = first_token(problem, span, rank);
      return blocks_for(visibility.keys_of_any({first, first + tile_tokens}));
    };
    const int count = ranks(span), typical = blocks_at((count - 1) / 2);
    const int rows = min(span.queries, tile_tokens) * pack_heads.value();
    return {span.queries, count * packs, max(blocks_at(0), typical), typical, 0.25f + rows / 64.f};
  }

  FMHA_HOST_DEVICE int num_splits(const ForwardProblem& problem, const Span& span,
                                  const SequenceLoad& load, int split_blocks) const {
    if (!problem.reproducible || problem.parts == 0) return load.num_splits(split_blocks);
    const int keys = min(span.keys, load.longest * block_n.value());
    return FixedSplits::count(span.queries, keys, problem.group_heads);
  }

  // No splits if the longest tile is a small part of what each SM has to do anyway.
  FMHA_HOST_DEVICE bool may_split(const ForwardProblem& problem, float work, int longest) const {
    return problem.parts > 0 && !problem.reproducible && longest > 2 &&
           8.f * longest * num_ctas > work;
  }

  // Candidate 0 splits nothing. The others cut the longest tile into about one SM's share of the
  // work, or finer.
  FMHA_HOST_DEVICE int split_blocks(int candidate, float work, int longest) const {
    const int shares = static_cast<int>(static_cast<float>(longest) * num_ctas / work);
    return ceil_div(longest, candidate == 0 ? 1 : max(shares - 2, 1) + candidate);
  }

  // Short KV splits fill gaps, but those of nearly full length go in whole waves.
  FMHA_HOST_DEVICE float time_for(const ForwardProblem& problem, const SplitCost& cost,
                                  int split_blocks) const {
    constexpr float kCombiningBlocks = 2;
    if (cost.parts > problem.parts) return INFINITY;
    const float waves = max(ceilf(cost.full_splits / num_ctas), 1.f);
    return max(cost.work / num_ctas, waves * (split_blocks + 1)) +
           (cost.parts > 0 ? kCombiningBlocks : 0);
  }

  FMHA_HOST_DEVICE void list_split_tokens(const ForwardProblem& problem, const PlanEntry& entry,
                                          int first_index) const {
    const int first = problem.element_of(entry.sequence) * problem.queries + entry.span.first_query;
    for (int token = 0; token < entry.span.queries; ++token) {
      scratch.split_tokens[first_index + token] = {
          first + token, entry.first_partial + token * entry.num_splits, entry.num_splits};
    }
  }
};

}  // namespace fmha
