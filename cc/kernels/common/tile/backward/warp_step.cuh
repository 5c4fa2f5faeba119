// A warp's share of one backward step: its 16 keys, as rows, against one M block of queries.
//
// What a query needs from the row table is read once in the warp: a lane takes the columns `lane`
// and `lane + 32` of each q_block.
#pragma once

#include "core/scheduler/masked_backward_tile.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// `Buffers` says where the warp's keys, the step's `QBlockStats` and the buffer for dS are.
template <class Config, class Buffers>
struct WarpStep {
  const BackwardProblem& problem;
  Buffers& buffers;
  const typename Config::Tile& tile;
  BackwardStep place;

  FMHA_DEVICE const ScoreOptions& options() const { return problem.forward.options; }

  FMHA_DEVICE int first_token() const { return place.block * Config::kBlockM; }
  FMHA_DEVICE int own_token(int half) const {
    return first_token() + 32 * half + opaque(lane_index());
  }
  FMHA_DEVICE int first_key() const { return tile.first_key + buffers.first_key_of_warp(); }
  FMHA_DEVICE int head_in_group() const { return tile.first_in_group + place.head; }

  // A row that does not exist borrows another's.
  FMHA_DEVICE const RowInfo& info_of(int token) const {
    return tile.rows[min(token, problem.forward.queries - 1)];
  }
};

}  // namespace fmha
