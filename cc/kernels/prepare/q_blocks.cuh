// In the backward preprocess and postprocess kernels, a CTA takes one q_block of 64 query rows.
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

// Neighbouring numbers are for neighbouring heads, whose rows lie side by side in memory.
FMHA_DEVICE QBlock q_block_at(const QBlockParams& params, int number) {
  const auto [batch_and_q_block, head] = params.query_heads.divmod(number);
  const auto [batch, q_block] = params.q_blocks_per_head.divmod(batch_and_q_block);
  return {batch, head, q_block * kChunkSide, params.problem.q_block_index(batch, head, q_block)};
}

}  // namespace fmha::prepare
