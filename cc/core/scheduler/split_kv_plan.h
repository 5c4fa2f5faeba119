// The split-KV plan, which planned_tile_scheduler.h follows when only the device knows the work
// (varlen, a paged KV cache), or when keys should be split.
//
// A plan kernel lists the sequences that have work, longest first (LPT), and cuts long ones into KV
// splits. Each split of each tile is computed on its own, and a combine kernel merges the partials.
#pragma once

#include <climits>
#include <cmath>

#include "core/problem/forward_problem.h"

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

// A reproducible sequence's KV splits follow from its own sizes alone. Each token of each has a
// partial, so only sequences with few queries are split.
struct FixedSplits {
  static constexpr int kMinKeys = 2048, kMaxParts = 16, kMaxPartRows = 1024;

  // That one sequence may need.
  static FMHA_HOST_DEVICE int max_parts(int group_heads) {
    return min(kMaxParts, kMaxPartRows / group_heads);
  }

  // `keys` are those that its longest tile sees.
  static FMHA_HOST_DEVICE int count(int queries, int keys, int group_heads) {
    return max(min(keys / kMinKeys, max_parts(group_heads) / max(queries, 1)), 1);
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

}  // namespace fmha
