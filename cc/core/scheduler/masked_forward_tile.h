// One block run of a forward tile under a row table. A tile is announced once for each run.
#pragma once

#include "core/scheduler/planned_forward_tile.h"

namespace fmha {

template <int kWgTiles>
struct MaskedForwardTile : PlannedForwardTile<kWgTiles> {
  bool is_first, is_last;  // Among the tile's block runs.
  bool needs_bits;         // Or else each row sees all of its interval.
  int interval;
  const RowInfo* rows;             // From the sequence's first.
  int64_t first_word, first_bias;  // The key head's, in the mask and in the bias.

  FMHA_HOST_DEVICE bool starts_its_rows() const { return is_first; }
  FMHA_HOST_DEVICE bool ends_its_rows() const { return is_last; }

  FMHA_HOST_DEVICE int head_in_group(const ForwardProblem& problem, TileRow row) const {
    return problem.group_heads - this->heads + this->head_in_pack(problem, row);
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

// Blocks start where pages' boxes, the bias's chunks and dropout's groups do.
FMHA_HOST_DEVICE int key_alignment(const ForwardProblem& problem) {
  const int of_bias = problem.options.bias.values ? BiasArray::kChunkColumns : 1;
  const int of_dropout = problem.options.dropout.seeds ? Dropout::kGroupKeys : 1;
  return max(problem.pages.box_rows, max(of_bias, of_dropout));
}

}  // namespace fmha
