// What the row table, a boolean mask and segments leave visible to one row, for kernels without
// block runs.
#pragma once

#include "arch/warp.cuh"
#include "core/problem/forward_problem.h"

namespace fmha {

struct QueryRow {
  int element;
  int batch_head;  // The key head, counted through the batch.
  int head_in_group, token;
};

// Those of `bits`, for the 32 keys from `first_key` on, that the row sees. The keys must exist.
FMHA_DEVICE uint32_t unmasked_keys(const ForwardProblem& problem, const QueryRow& row,
                                   int first_key, uint32_t bits) {
  const ScoreOptions& options = problem.options;
  const RowInfo& info = options.rows[int64_t{row.element} * problem.queries + row.token];
  bits &= range_bits(info.keys[kOwnKeys].from(first_key)) |
          range_bits(info.keys[kGlobalKeys].from(first_key));
  if (const MaskBits& mask = options.mask; mask.words) {
    bits &= mask.bits(mask.masks_of(row.batch_head, row.head_in_group, 1).first, row.token,
                      first_key - info.mask_origin);
  }
  return options.in_own_segment(bits, first_key, info,
                                options.key_segments + int64_t{row.element} * problem.keys);
}

}  // namespace fmha
