// The indexer's kernels: two that score keys, and one that selects the best.
#pragma once

#include "core/scheduler/top_k_schedule.h"
#include "kernels/kernel_image.h"

namespace fmha::top_k {

struct Params {
  TopKProblem problem;
  TopKChunk chunk;
};

// A Hopper warpgroup's columns are tokens times padded heads.
inline constexpr int kHopperColumns = 128, kHopperWarpgroups = 3;

FMHA_HOST_DEVICE constexpr int padded_head_bits(int heads) {
  return heads <= 32 ? 5 : heads <= 64 ? 6 : 7;
}

// The grids of these two are groups by splits. Hopper's is for operands that both have `type`, and
// the portable one widens them to it.
KernelImage hopper_scores_image(DataType type);
KernelImage portable_scores_image(DataType type);
inline constexpr int kPortableCtasPerSm = 2;

// It takes a CTA for each row, of up to `keys` scores.
KernelImage select_image(int keys);

}  // namespace fmha::top_k
