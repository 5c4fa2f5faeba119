// One block run of a forward tile under a row table. A tile is announced once for each run.
#pragma once

#include "core/scheduler/planned_forward_tile.h"

namespace fmha {

template <int kWgTiles>
struct MaskedForwardTile : PlannedForwardTile<kWgTiles> {
  bool is_first, is_last;  // Among the tile's block runs.
  bool needs_bits;         // Or else each row sees all of its interval.
  int interval;
  const RowInfo* rows;  // From the sequence's first.
  int64_t first_bias;   // The key head's.
  MaskRange masks;      // Of its pack of heads.

  FMHA_HOST_DEVICE bool starts_its_rows() const { return is_first; }
  FMHA_HOST_DEVICE bool ends_its_rows() const { return is_last; }

  // Fills in all but its keys, and returns the index of its KV split.
  FMHA_HOST_DEVICE int locate(int index, PlanEntry entry, const ForwardProblem& problem,
                              const PlannedTileScheduler& scheduler) {
    const int split = PlannedForwardTile<kWgTiles>::locate(index, entry, problem, scheduler);
    const ScoreOptions& options = problem.options;
    rows = options.rows + int64_t{this->place.batch} * problem.queries + this->first_query;
    is_first = true;
    needs_bits = options.mask.words;
    masks = options.mask.masks_of(batch_key_head(problem), first_in_group(problem),
                                  scheduler.pack_heads.value());
    first_bias = options.bias.shape.first_of(batch_key_head(problem));
    return split;
  }

  FMHA_HOST_DEVICE int first_in_group(const ForwardProblem& problem) const {
    return problem.group_heads - this->heads;
  }

  FMHA_HOST_DEVICE int head_in_group(const ForwardProblem& problem, TileRow row) const {
    return first_in_group(problem) + this->head_in_pack(problem, row);
  }

  // The key head, counted through the batch.
  FMHA_HOST_DEVICE int batch_key_head(const ForwardProblem& problem) const {
    return this->place.batch * problem.key_heads + this->place.key_head;
  }

  FMHA_HOST_DEVICE Range live_tokens(int first, int count) const {
    const int begin = this->place.first_token + first;
    return this->visibility.live_part({begin, begin + count});
  }

  // A row that does not exist borrows another's.
  FMHA_HOST_DEVICE const RowInfo& info_of(int token) const {
    return rows[clamp(token, 0, this->queries - 1)];
  }

  FMHA_HOST_DEVICE Range keys_of(int token) const {
    return info_of(token).keys[interval].from(this->first_key).within(this->live_keys);
  }
};

// A whole tile whose blocks come from a list. `blocks` and `interior` count places in that.
template <int kWgTiles>
struct ListedForwardTile : MaskedForwardTile<kWgTiles> {
  const ListedBlock* list;
  ListedBlock last;  // It runs first. A tile that sees nothing has only this, which is not listed.

  FMHA_HOST_DEVICE int first_key_of(int block, int block_n) const {
    return (block == this->blocks.count - 1 ? last.block : list[block].block) * block_n;
  }

  FMHA_HOST_DEVICE void init(int index, PlanEntry entry, const ForwardProblem& problem,
                             const PlannedTileScheduler& scheduler) {
    const int split = this->locate(index, entry, problem, scheduler);
    list = problem.options.lists.of(this->batch_key_head(problem), this->first_in_group(problem),
                                    this->place.first_token / MaskBits::kBlockSide);
    const ListHeader header = BlockLists::header_of(list);
    const auto [first, count] = KeyBlocks{0, header.count}.split(split, this->num_splits, 1);
    list += first;
    last = count > 0 ? list[count - 1] : ListedBlock{0, ListedBlock::kUnderRowMasks};
    this->is_last = true;
    this->blocks = {0, max(count, 1)};
    this->live_keys = count > 0 ? this->visibility.live_keys() : Range{};
    for (Range& interior : this->interior) interior = {0, min(header.interior - first, count)};
  }
};

// Blocks start where a mask's blocks, pages' boxes, the bias's chunks and dropout's groups do.
FMHA_HOST_DEVICE int key_alignment(const ForwardProblem& problem) {
  if (problem.options.mask.table && !problem.key_offsets.values) return MaskBits::kBlockSide;
  const int of_bias = problem.options.bias.values ? BiasArray::kChunkColumns : 1;
  const int of_dropout = problem.options.dropout.seeds ? Dropout::kGroupKeys : 1;
  return max(problem.pages.box_rows, max(of_bias, of_dropout));
}

}  // namespace fmha
