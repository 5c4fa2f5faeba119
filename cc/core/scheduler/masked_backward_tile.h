// One block run of a backward tile under a row table. A tile is announced once for each run.
//
// The tiles that visit an M block need not be consecutive here. So whichever comes first overwrites
// the block's dq_accum, unless that was cleared. For reproducible results, each looks for the
// visitor before it.
#pragma once

#include "core/mask/block_runs.h"
#include "core/scheduler/backward_tile_scheduler.h"

namespace fmha {

template <int kBlockM, int kBlockN>
struct MaskedBackwardTile : BackwardTile {
  bool is_first, is_last;  // Among the tile's block runs.
  Range left;              // The M blocks for later runs.
  uint32_t ordinal;        // How many tiles its CTA had before.
  int first_in_group;      // Its first head, within the GQA group.
  Range live_keys;
  const RowInfo* rows;  // The batch element's, as are the next two.
  const int* key_segments;
  const MBlockBounds* block_bounds;
  MaskRange masks;                  // Of its heads.
  const uint8_t* cells;             // The key head's, as are the next two.
  int64_t first_bias, first_dbias;  // In their arrays.
  // For reproducible results, tiles that add to the same part of dbias go in ticket order.
  int* dbias_semaphore;
  int dbias_ticket;

  FMHA_HOST_DEVICE bool starts_its_keys() const { return is_first; }
  FMHA_HOST_DEVICE bool ends_its_keys() const { return is_last; }
  FMHA_HOST_DEVICE int rank() const { return static_cast<uint32_t>(first_key) / kBlockN; }

  // Fills in all but the block run. `left` may end with hidden blocks.
  FMHA_HOST_DEVICE void init(uint32_t index, const BackwardProblem& problem,
                             const BackwardTileScheduler& scheduler) {
    if (!locate(index, problem, scheduler, kBlockN)) return;
    const ForwardProblem& forward = problem.forward;
    const ScoreOptions& options = forward.options;
    left = scheduler.split_of(
        problem.block_bounds.hulls[int64_t{batch} * problem.block_bounds.key_tiles + rank()]
            .blocks(),
        column);
    visibility = problem.bounds(batch);
    live_keys = visibility.live_keys();
    first_in_group = first_head - key_head * forward.group_heads;
    rows = options.rows + int64_t{batch} * forward.queries;
    key_segments = options.key_segments + int64_t{batch} * forward.keys;
    block_bounds = problem.block_bounds.blocks + int64_t{batch} * problem.block_bounds.query_blocks;

    const int batch_key_head = batch * forward.key_heads + key_head;
    masks = options.mask.masks_of(batch_key_head, first_in_group, scheduler.column_heads);
    cells = options.mask.cells + options.mask.cell_shape.first_of(batch_key_head);
    first_bias = options.bias.shape.first_of(batch_key_head);
    first_dbias = problem.dbias.shape.first_of(batch_key_head);
    dlogits_scale = problem.repeats_dlogits ? 0.f
                    : forward.head_scales   ? forward.head_scales[batch_key_head].dlogits
                                            : 1.f;
    dbias_semaphore = nullptr;
    if (forward.reproducible && problem.dbias.values) {
      find_dbias_ticket(problem, batch_key_head);
    }
  }

  // Of an M block and the tile of this column that starts at `key`.
  template <bool kAlwaysHasTable = false>
  FMHA_HOST_DEVICE BlockKind block_kind(const ForwardProblem& problem, int block, int key) const {
    const Range keys = {key, key + kBlockN};
    const BlockKind kind = block_bounds[block].block_kind(keys);
    if (kind == BlockKind::kHidden || !problem.options.mask.words) return kind;
    if (const MaskBits& mask = problem.options.mask; kAlwaysHasTable || mask.table) {
      constexpr uint32_t kSide = MaskBits::kBlockSide;
      return min(kind,
                 mask.kind_among(mask.kinds_in_table(masks, block * kBlockM / kSide, key / kSide)));
    }
    // With varlen, the rows of a block have a flat mask at different keys.
    if (!problem.is_dense()) return BlockKind::kPartial;
    const Range tokens = {block * kBlockM, (block + 1) * kBlockM};
    return min(kind, problem.options.mask.kind_in_cells(cells, tokens, keys));
  }

  // One more than the rank of the last tile before this that visits `block`, or 0 if none does.
  template <bool kAlwaysHasTable = false>
  FMHA_HOST_DEVICE int ticket_at(const ForwardProblem& problem, int block) const {
#pragma unroll 1
    for (int key = first_key;;) {
      const int end = block_bounds[block].end_before(key);
      if (end == 0) return 0;
      key = (end - 1) & -kBlockN;
      if (block_kind<kAlwaysHasTable>(problem, block, key) != BlockKind::kHidden)
        return key / kBlockN + 1;
    }
  }

 private:
  // A reproducible pass has no token splits.
  FMHA_HOST_DEVICE void find_dbias_ticket(const BackwardProblem& problem, int batch_key_head) {
    const DBias& gradient = problem.dbias;
    const int split = column - key_head * problem.splits.heads;
    int64_t part = gradient.shape.key_heads.at(batch_key_head);
    dbias_ticket = gradient.sharers.at(batch_key_head);
    if (gradient.shape.group_heads == 1) {
      dbias_ticket = dbias_ticket * problem.splits.heads + split;
    } else {
      part = part * problem.splits.heads + split;
    }
    dbias_semaphore =
        problem.block_bounds.dbias_semaphore + part * problem.block_bounds.key_tiles + rank();
  }
};

// A whole tile whose M blocks come from a list. `blocks`, and so its steps, count places in that.
template <int kBlockM, int kBlockN>
struct ListedBackwardTile : MaskedBackwardTile<kBlockM, kBlockN> {
  const ListedBlock* list;

  FMHA_HOST_DEVICE BackwardStep with_m_block(BackwardStep step) const {
    return {list[step.block].block, step.head};
  }

  // The dQ writers have no registers for the code of a flat mask as well.
  FMHA_HOST_DEVICE int ticket_at(const ForwardProblem& problem, int block) const {
    return MaskedBackwardTile<kBlockM, kBlockN>::template ticket_at<true>(problem, block);
  }

  FMHA_HOST_DEVICE void init(uint32_t index, const BackwardProblem& problem,
                             const BackwardTileScheduler& scheduler) {
    MaskedBackwardTile<kBlockM, kBlockN>::init(index, problem, scheduler);
    if (!this->exists()) return;
    const ForwardProblem& forward = problem.forward;
    list = forward.options.lists.of(this->batch * forward.key_heads + this->key_head,
                                    this->first_in_group, this->rank());
    this->is_first = this->is_last = true;
    this->blocks = scheduler.split_of({0, BlockLists::header_of(list).count}, this->column);
  }
};

}  // namespace fmha
