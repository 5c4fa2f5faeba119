// A forward tile that comes from the split-KV plan: one KV split, for some rows of one sequence.
#pragma once

#include "core/scheduler/forward_tile.h"
#include "core/scheduler/planned_tile_scheduler.h"

namespace fmha {

// Tokens and keys count from the sequence's first.
template <int kWgTiles>
struct PlannedForwardTile : ForwardTile<kWgTiles> {
  int sequence, first_query, first_key, queries;
  int heads;  // In its pack.
  int num_splits;
  Range live_keys;
  bool reads_alone;     // No other tile of its sequence reads the same keys.
  bool has_sinks;       // Only the first KV split does.
  float* out_partials;  // Unused if the tile is not split, and writes the final results.
  float* lse_partials;
  static constexpr bool kMayBeSplit = true;

  FMHA_HOST_DEVICE Destination destination(const ForwardProblem& problem) const {
    if (num_splits == 1) return {problem.out_type, problem.out, problem.lse, problem.lse_low};
    return {DataType::kFloat32, out_partials, lse_partials,
            PlanScratch::lows_of(problem, lse_partials)};
  }

  FMHA_HOST_DEVICE const float* sinks(const ForwardProblem& problem) const {
    return has_sinks ? problem.sinks : nullptr;
  }

  FMHA_HOST_DEVICE OutputRow output_row(const ForwardProblem& problem, TileRow row) const {
    const int64_t whole_tokens = int64_t{row.token} * problem.query_heads;
    return {
        is_below(this->place.first_token + row.token, queries) && row.index - whole_tokens < heads,
        this->first_row_index + row.index + whole_tokens * (num_splits - 1)};
  }

  // Fills in all but its keys, and returns the index of its KV split.
  FMHA_HOST_DEVICE int locate(int index, PlanEntry entry, const ForwardProblem& problem,
                              const PlannedTileScheduler& scheduler) {
    const int ranks = scheduler.ranks(entry.span), columns = scheduler.packs * entry.num_splits;
    const auto [column, rank] =
        place_from_the_end(entry.end_tile - 1 - index, columns, ranks, scheduler.num_ctas);
    // Neighbouring heads run together, since their keys lie side by side in memory.
    const int split = column / scheduler.packs;
    const auto [key_head, pack] =
        scheduler.packs_per_key_head.divmod(column - split * scheduler.packs);
    const int head_in_group = pack * scheduler.pack_heads.value();
    TilePlace& place = this->place;
    place = {problem.element_of(entry.sequence), key_head,
             key_head * problem.group_heads + head_in_group,
             scheduler.first_token(problem, entry.span, rank)};

    sequence = entry.sequence, num_splits = entry.num_splits, queries = entry.span.queries;
    first_query = entry.span.first_query, first_key = entry.span.first_key;
    reads_alone = ranks == 1 && scheduler.packs == problem.key_heads;
    heads = problem.group_heads - head_in_group;
    out_partials = scheduler.scratch.out_partials, lse_partials = scheduler.scratch.lse_partials;
    const int64_t first_partial =
        entry.first_partial + int64_t{place.first_token} * num_splits + split;
    this->first_row_index =
        num_splits == 1
            ? problem.row_index(place.batch, first_query + place.first_token, place.first_head)
            : first_partial * problem.query_heads + place.first_head;
    this->scale = problem.scale_of(place.batch, place.key_head);
    has_sinks = split == 0;
    this->visibility = problem.visibility(sequence, entry.span);
    return split;
  }

  // Fills the tile in where it lies, since the warp that calls this has few registers.
  FMHA_HOST_DEVICE void init(int index, PlanEntry entry, const ForwardProblem& problem,
                             const PlannedTileScheduler& scheduler, int block_n) {
    take_keys(locate(index, entry, problem, scheduler), problem.pages.box_rows, scheduler, block_n);
  }

  // Takes the split's share of the keys that lengths and windows leave. `alignment` is a power of
  // two.
  FMHA_HOST_DEVICE void take_keys(int split, int alignment, const PlannedTileScheduler& scheduler,
                                  int block_n) {
    live_keys = this->visibility.live_keys();
    Range keys = this->visible_keys(scheduler);
    if (!keys.empty()) keys.begin &= -alignment;
    this->blocks = KeyBlocks::covering(keys, block_n).split(split, num_splits, block_n);
    // A tile with fewer blocks than KV splits still has empty partials to write.
    if (this->blocks.count == 0) {
      this->visibility.key_length = 0, live_keys = {};
      this->blocks = KeyBlocks::covering({}, block_n);
    }
    this->classify_blocks(scheduler, block_n);
  }

 private:
  // `TileOrder` without its host arithmetic. Every section is two waves long, so that the GPU is
  // full until a sequence ends and yet reads few heads at a time; only the first may be shorter.
  static FMHA_HOST_DEVICE TileOrder::Place place_from_the_end(int distance, int columns, int ranks,
                                                              int num_ctas) {
    const int full_width = min(columns_for_waves(2, ranks, num_ctas), columns);
    const int later_columns = distance / (full_width * ranks) * full_width;
    const int width = min(full_width, columns - later_columns);
    const int in_section = distance - later_columns * ranks, later_ranks = in_section / width;
    return {columns - 1 - later_columns - (in_section - later_ranks * width),
            ranks - 1 - later_ranks};
  }
};

}  // namespace fmha
