// The forward pass's schedule when only the device knows the work, or when keys should be split.
//
// A first kernel lists the sequences that have work, longest first, and cuts long ones into pieces
// of keys. Each piece of each tile is computed on its own, and a last kernel combines the pieces.
#pragma once

#include <climits>
#include <cmath>

#include "core/problem/forward_problem.h"
#include "core/scheduler/pack_gqa.h"

namespace fmha {

// One memory sector. The plan leaves all but the first three fields zero.
struct PlanHeader {
  int split_tokens, most_pieces;
  int offsets_fall;    // Python rules that out but in 0.1.0's exports. All rows are then empty.
  int tiles_taken[2];  // After each block's first: by the first launch, and by a retry.
  int needs_retry;
  int has_bad_pages;    // A tile has met a page outside the pool.
  int blocks_finished;  // Of the last kernel, which counts them only then.
};

// One memory sector. The list ends with `kEndMarks` entries that have no pieces.
struct alignas(16) PlanEntry {
  static constexpr int kEndMarks = 32;

  int end_tile = INT_MAX;  // Tiles are numbered through the list.
  int sequence, pieces = 0, first_part;
  Span span;
};

// A token whose pieces are the parts from `first_part` on. A part has a state for each head.
struct alignas(16) SplitToken {
  int token;  // Counted through the batch.
  int first_part, pieces;
};

// Plans for every GPU fit the same scratch memory: with more parts than it holds, they split less.
struct PlanScratch {
  PlanHeader* header;
  PlanEntry* entries;
  SplitToken* split_tokens;
  float* part_outs;  // [parts, query heads, value size]
  float* part_lses;  // [2, parts, query heads]: their high parts, and their low ones.

  static PlanScratch of(const ForwardProblem& problem) {
    PlanScratch scratch;
    scratch.header = reinterpret_cast<PlanHeader*>(problem.scratch);
    scratch.entries = reinterpret_cast<PlanEntry*>(scratch.header + 1);
    scratch.split_tokens = reinterpret_cast<SplitToken*>(
        scratch.entries + problem.sequence_count() + PlanEntry::kEndMarks);
    scratch.part_outs = reinterpret_cast<float*>(scratch.split_tokens + problem.parts);
    scratch.part_lses =
        scratch.part_outs + int64_t{problem.parts} * problem.query_heads * problem.value_size;
    return scratch;
  }

  static FMHA_HOST_DEVICE float* lows_of(const ForwardProblem& problem, float* part_lses) {
    return part_lses + problem.parts * problem.query_heads;
  }

  // In words of four bytes.
  static int64_t size(int64_t sequences, int64_t parts, int64_t heads, int64_t value_size) {
    static_assert(sizeof(PlanHeader) == 32 && sizeof(PlanEntry) == 32 && sizeof(SplitToken) == 16);
    return 8 * (1 + sequences + PlanEntry::kEndMarks) + parts * (4 + heads * (value_size + 2));
  }
};

// A sequence's work. Time is counted in blocks of keys.
struct SequenceLoad {
  int queries, tiles;
  int longest, typical;  // Among its tiles.
  float split_cost;      // For each piece, of writing its state and reading it again.

  FMHA_HOST_DEVICE float work() const { return static_cast<float>(tiles) * (typical + 1); }

  // The first of 32 classes holds the longest sequences. There are three to an octave.
  FMHA_HOST_DEVICE int length_class() const {
    return 31 - smaller(static_cast<int>(3 * log2f(static_cast<float>(longest))), 31);
  }

  FMHA_HOST_DEVICE int pieces(int piece_blocks) const {
    return divide_rounding_up(longest, piece_blocks);
  }
};

// What one length of pieces would cost, summed over sequences.
struct SplitCost {
  float work, full_pieces, parts;

  FMHA_HOST_DEVICE void add(const SequenceLoad& load, int piece_blocks) {
    if (load.tiles == 0) return;
    const float pieces = load.pieces(piece_blocks), tiles = load.tiles;
    work += tiles * (load.typical + pieces + (pieces > 1 ? pieces * load.split_cost : 0));
    if (load.typical > 0.75f * piece_blocks * pieces) full_pieces += tiles * pieces;
    if (pieces > 1) parts += pieces * load.queries;
  }

  FMHA_HOST_DEVICE void add(const SplitCost& other) {
    work += other.work, full_pieces += other.full_pieces, parts += other.parts;
  }
};

struct PlannedSchedule : Packing {
  static constexpr int kCandidates = 32;

  Divisor tile_divisor, block_keys;
  int packs, multiprocessors;
  PlanScratch scratch;

  static PlannedSchedule of(const ForwardProblem& problem, int slabs, int block_keys,
                            int multiprocessors, int slab_rows = kSlabRows) {
    const Packing packing =
        Packing::of(problem.typical_queries(), problem.group_heads, slabs, false, slab_rows);
    return {packing,
            Divisor(packing.tile_tokens),
            Divisor(block_keys),
            problem.key_heads * packing.packs_per_key_head.value(),
            multiprocessors,
            PlanScratch::of(problem)};
  }

  // The tiles of one pack and piece.
  FMHA_HOST_DEVICE int ranks(const Span& span) const {
    return tile_divisor.divide(span.queries + tile_tokens - 1).quotient;
  }

  // Ranks run from the longest tile to the shortest, as in the dense schedule.
  FMHA_HOST_DEVICE int first_token(const ForwardProblem& problem, const Span& span,
                                   int rank) const {
    return problem.window.right < Window::kUnbounded ? span.queries - (rank + 1) * tile_tokens
                                                     : rank * tile_tokens;
  }

  // Idle slots cost no tile: the last kernel writes their zeros.
  FMHA_HOST_DEVICE bool is_idle(const Span& span, const Visibility& visibility) const {
    return span.queries <= tile_tokens && visibility.live_keys().empty();
  }

  // Whether some row may be split, idle or spare.
  bool needs_finishing(const ForwardProblem& problem) const {
    return problem.parts > 0 || !problem.is_dense() || problem.queries <= tile_tokens;
  }

  // At least one, as in `KeyBlocks::covering`.
  FMHA_HOST_DEVICE int blocks_for(Range keys) const {
    return block_keys.divide(larger(keys.end - keys.begin - 1, 0)).quotient + 1;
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
    const int rows = smaller(span.queries, tile_tokens) * pack_heads.value();
    return {span.queries, count * packs, larger(blocks_at(0), typical), typical,
            0.25f + rows / 64.f};
  }

  // Not if the longest tile is a small part of what each multiprocessor has to do anyway.
  FMHA_HOST_DEVICE bool may_split(const ForwardProblem& problem, float work, int longest) const {
    return problem.parts > 0 && longest > 2 && 8.f * longest * multiprocessors > work;
  }

  // Candidate 0 splits nothing. The others cut the longest tile into about one multiprocessor's
  // share of the work, or finer.
  FMHA_HOST_DEVICE int piece_blocks(int candidate, float work, int longest) const {
    const int shares = static_cast<int>(static_cast<float>(longest) * multiprocessors / work);
    return divide_rounding_up(longest, candidate == 0 ? 1 : larger(shares - 2, 1) + candidate);
  }

  // Short pieces fill gaps, but those of nearly full length go in whole waves.
  FMHA_HOST_DEVICE float time_for(const ForwardProblem& problem, const SplitCost& cost,
                                  int piece_blocks) const {
    constexpr float kCombiningBlocks = 2;
    if (cost.parts > problem.parts) return INFINITY;
    const float waves = larger(ceilf(cost.full_pieces / multiprocessors), 1.f);
    return larger(cost.work / multiprocessors, waves * (piece_blocks + 1)) +
           (cost.parts > 0 ? kCombiningBlocks : 0);
  }

  FMHA_HOST_DEVICE void list_split_tokens(const ForwardProblem& problem, const PlanEntry& entry,
                                          int first_index) const {
    const int first = problem.element_of(entry.sequence) * problem.queries + entry.span.first_query;
    for (int token = 0; token < entry.span.queries; ++token) {
      scratch.split_tokens[first_index + token] = {
          first + token, entry.first_part + token * entry.pieces, entry.pieces};
    }
  }
};

}  // namespace fmha
