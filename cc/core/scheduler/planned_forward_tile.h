// A forward tile that comes from a plan: one piece of the keys, for some rows of one sequence.
#pragma once

#include "core/scheduler/forward_tile.h"
#include "core/scheduler/split_kv_plan.h"

namespace fmha {

// Tokens and keys count from the sequence's first.
template <int kSlabs>
struct PlannedTile : ForwardTile<kSlabs> {
  int sequence, first_query, first_key, queries;
  int heads;  // In its pack.
  int pieces;
  Range live_keys;
  bool reads_alone;  // No other tile of its sequence reads the same keys.
  bool has_sinks;    // Only the first piece does.
  float* part_outs;  // Null if the tile is whole, and writes the results themselves.
  float* part_lses;
  static constexpr bool kMayBeSplit = true;

  FMHA_HOST_DEVICE Destination destination(const ForwardProblem& problem) const {
    if (pieces == 1) return {problem.out_type, problem.out, problem.lse, problem.lse_low};
    return {DataType::kFloat32, part_outs, part_lses, PlanScratch::lows_of(problem, part_lses)};
  }

  FMHA_HOST_DEVICE const float* sinks(const ForwardProblem& problem) const {
    return has_sinks ? problem.sinks : nullptr;
  }

  FMHA_HOST_DEVICE OutputRow output_row(const ForwardProblem& problem, TileRow row) const {
    const int64_t whole_tokens = int64_t{row.token} * problem.query_heads;
    return {
        is_below(this->place.first_token + row.token, queries) && row.index - whole_tokens < heads,
        this->first_row_index + row.index + whole_tokens * (pieces - 1)};
  }

  // Fills in all but its keys, and returns which piece of them it has.
  FMHA_HOST_DEVICE int take_place(int index, PlanEntry entry, const ForwardProblem& problem,
                                  const PlannedSchedule& schedule) {
    const int ranks = schedule.ranks(entry.span), columns = schedule.packs * entry.pieces;
    const auto [column, rank] =
        place_from_the_end(entry.end_tile - 1 - index, columns, ranks, schedule.multiprocessors);
    // Neighbouring heads run together, since their keys lie side by side in memory.
    const int piece = column / schedule.packs;
    const auto [key_head, pack] =
        schedule.packs_per_key_head.divide(column - piece * schedule.packs);
    const int head_in_group = pack * schedule.pack_heads.value();
    TilePlace& place = this->place;
    place = {problem.element_of(entry.sequence), key_head,
             key_head * problem.group_heads + head_in_group,
             schedule.first_token(problem, entry.span, rank)};

    sequence = entry.sequence, pieces = entry.pieces, queries = entry.span.queries;
    first_query = entry.span.first_query, first_key = entry.span.first_key;
    reads_alone = ranks == 1 && schedule.packs == problem.key_heads;
    heads = problem.group_heads - head_in_group;
    part_outs = schedule.scratch.part_outs, part_lses = schedule.scratch.part_lses;
    const int64_t first_part = entry.first_part + int64_t{place.first_token} * pieces + piece;
    this->first_row_index =
        pieces == 1
            ? problem.row_index(place.batch, first_query + place.first_token, place.first_head)
            : first_part * problem.query_heads + place.first_head;
    this->scale = problem.scales.at(place.batch);
    has_sinks = piece == 0;
    this->visibility = problem.visibility(sequence, entry.span);
    return piece;
  }

  // Fills the tile in where it lies, since the warp that calls this has few registers.
  FMHA_HOST_DEVICE void become(int index, PlanEntry entry, const ForwardProblem& problem,
                               const PlannedSchedule& schedule, int block_keys) {
    take_keys(take_place(index, entry, problem, schedule), problem.pages.box_rows, schedule,
              block_keys);
  }

  // Those that lengths and windows leave. `alignment` is a power of two.
  FMHA_HOST_DEVICE void take_keys(int piece, int alignment, const PlannedSchedule& schedule,
                                  int block_keys) {
    live_keys = this->visibility.live_keys();
    Range keys = this->keys_in_sight(schedule);
    if (!keys.empty()) keys.begin &= -alignment;
    this->blocks = KeyBlocks::covering(keys, block_keys).piece(piece, pieces, block_keys);
    // A tile with fewer blocks than pieces still has empty states to write.
    if (this->blocks.count == 0) {
      this->visibility.key_length = 0, live_keys = {};
      this->blocks = KeyBlocks::covering({}, block_keys);
    }
    this->classify_blocks(schedule, block_keys);
  }

 private:
  // `SectionOrder` without its host arithmetic. Every section is two waves long, so that the GPU is
  // full until a sequence ends and yet reads few heads at a time; only the first may be shorter.
  static FMHA_HOST_DEVICE SectionOrder::Place place_from_the_end(int distance, int columns,
                                                                 int ranks, int multiprocessors) {
    const int full_width = smaller(columns_for_waves(2, ranks, multiprocessors), columns);
    const int later_columns = distance / (full_width * ranks) * full_width;
    const int width = smaller(full_width, columns - later_columns);
    const int in_section = distance - later_columns * ranks, later_ranks = in_section / width;
    return {columns - 1 - later_columns - (in_section - later_ranks * width),
            ranks - 1 - later_ranks};
  }
};

}  // namespace fmha
