// The backward preprocess and postprocess kernels work on one q_block of 64 query rows at a time.
#pragma once

#include "arch/warp.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {

struct QBlock {
  int batch, head, first_token;
  int64_t index;
};

// The last come first, since what the kernel before wrote last is still in L2.
FMHA_DEVICE int reversed_cta(int blocks) { return blocks - 1 - blockIdx.x; }

// Neighbouring numbers are for adjacent heads.
FMHA_DEVICE QBlock q_block_at(const QBlockParams& params, int number) {
  const auto [range_and_q_block, in_range] = params.adjacent_heads.divmod(number);
  const auto [range, q_block] = params.q_blocks_per_head.divmod(range_and_q_block);
  const auto [batch, head] =
      params.query_heads.divmod(range * params.adjacent_heads.value() + in_range);
  return {batch, head, q_block * kChunkSide, params.problem.q_block_index(batch, head, q_block)};
}

}  // namespace fmha::prepare
