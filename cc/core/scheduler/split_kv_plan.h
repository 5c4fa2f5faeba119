// The split-KV plan: the forward tile scheduler for when only the device knows the work (varlen, a
// paged KV cache), or when keys should be split.
//
// A plan kernel lists the sequences that have work, longest first (LPT), and cuts long ones into KV
// splits. Each split of each tile is computed on its own, and a combine kernel merges the partials.
#pragma once

#include <climits>
#include <cmath>

#include "core/problem/forward_problem.h"
#include "core/scheduler/pack_gqa.h"

namespace fmha {

// One memory sector. The plan leaves all but the first three fields zero.
struct PlanHeader {
  int split_tokens, max_splits;
  int offsets_fall;     // Python rules that out but in 0.1.0's exports. All rows are then empty.
  int tile_counter[2];  // Tiles claimed after each CTA's first: by the launch, and by its retry.
  int needs_retry;
  int has_bad_pages;  // A tile has met a page outside the pool.
  int ctas_finished;  // CTAs of the combine kernel, counted only after a bad page.
};

// One memory sector. The list ends with `kEndMarks` entries that have no KV splits.
struct alignas(16) PlanEntry {
  static constexpr int kEndMarks = 32;

  int end_tile = INT_MAX;  // Tiles are numbered through the list.
  int sequence, num_splits = 0, first_partial;
  Span span;
};

// A token whose KV splits write the partials from `first_partial` on. A partial has O and lse for
// each head.
struct alignas(16) SplitToken {
  int token;  // Counted through the batch.
  int first_partial, num_splits;
};

// Plans for every GPU fit the same scratch memory: with more partials than it holds, they split
// less.
struct PlanScratch {
  PlanHeader* header;
  PlanEntry* entries;
  SplitToken* split_tokens;
  float* out_partials;  // [parts, query heads, value size]
  float* lse_partials;  // [2, parts, query heads]: their high parts, and their low ones.

  static PlanScratch of(const ForwardProblem& problem) {
    PlanScratch scratch;
    scratch.header = reinterpret_cast<PlanHeader*>(problem.scratch);
    scratch.entries = reinterpret_cast<PlanEntry*>(scratch.header + 1);
    scratch.split_tokens = reinterpret_cast<SplitToken*>(
        scratch.entries + problem.sequence_count() + PlanEntry::kEndMarks);
    scratch.out_partials = reinterpret_cast<float*>(scratch.split_tokens + problem.parts);
    scratch.lse_partials =
        scratch.out_partials + int64_t{problem.parts} * problem.query_heads * problem.value_size;
    return scratch;
  }

  static FMHA_HOST_DEVICE float* lows_of(const ForwardProblem& problem, float* lse_partials) {
    return lse_partials + problem.parts * problem.query_heads;
  }
};

// A sequence's work. Time is counted in blocks of keys.
struct SequenceLoad {
  int queries, tiles;
  int longest, typical;  // Among its tiles.
  float split_cost;      // For each KV split, of writing its partial and reading it again.

  FMHA_HOST_DEVICE float work() const { return static_cast<float>(tiles) * (typical + 1); }

  // The first of 32 classes holds the longest sequences. There are three to an octave.
  FMHA_HOST_DEVICE int length_class() const {
    return 31 - min(static_cast<int>(3 * log2f(static_cast<float>(longest))), 31);
  }

  FMHA_HOST_DEVICE int num_splits(int split_blocks) const {
    return ceil_div(longest, split_blocks);
  }
};

// What one length of KV splits would cost, summed over sequences.
struct SplitCost {
  float work, full_splits, parts;

  FMHA_HOST_DEVICE void add(const SequenceLoad& load, int split_blocks) {
    if (load.tiles == 0) return;
    const float num_splits = load.num_splits(split_blocks), tiles = load.tiles;
    work +=
        tiles * (load.typical + num_splits + (num_splits > 1 ? num_splits * load.split_cost : 0));
    if (load.typical > 0.75f * split_blocks * num_splits) full_splits += tiles * num_splits;
    if (num_splits > 1) parts += num_splits * load.queries;
  }

  FMHA_HOST_DEVICE void add(const SplitCost& other) {
    work += other.work, full_splits += other.full_splits, parts += other.parts;
  }
};

struct PlannedTileScheduler : PackGQA {
  static constexpr int kCandidates = 32;

  FastDivmod tile_divisor, block_n;
  int packs, num_ctas;
  PlanScratch scratch;

  static PlannedTileScheduler of(const ForwardProblem& problem, int wg_tiles, int block_n,
                                 int num_ctas, int wg_tile_rows = kWgTileRows) {
    const PackGQA pack_gqa =
        PackGQA::of(problem.typical_queries(), problem.group_heads, wg_tiles, false, wg_tile_rows);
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
    if (span.falls()) return {};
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

  // No splits if the longest tile is a small part of what each SM has to do anyway.
  FMHA_HOST_DEVICE bool may_split(const ForwardProblem& problem, float work, int longest) const {
    return problem.parts > 0 && longest > 2 && 8.f * longest * num_ctas > work;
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
