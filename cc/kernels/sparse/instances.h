// The kernels of top-k attention, as the host sees them.
#pragma once

#include "core/scheduler/sparse_tile.h"
#include "kernels/kernel_image.h"

namespace fmha::sparse {

template <class Problem>
struct Params {
  Problem problem;
  SparseScheduler scheduler;
  ResolvedLists resolved;
};

using ForwardParams = Params<SparseProblem>;
using BackwardParams = Params<SparseBackwardProblem>;

// Kernels for every GPU, in which a team of warps has a tile, and each of them a slice of its
// columns. The host sets their threads.

inline constexpr int kTeamHeads = 16, kSliceColumns = 128, kStepKeys = 16, kMaxCtaWarps = 8;

FMHA_HOST_DEVICE int team_warps(const ForwardProblem& problem) {
  return ceil_div(max(problem.head_size, problem.value_size), kSliceColumns);
}

KernelImage forward_image(DataType type, bool has_8_bit_cache);
KernelImage backward_image(DataType type);

// dK and dV of blocks. The grid is (chunks of pairs * a block's tiles * slices * batch * heads).

inline constexpr int kDkvTileKeys = 64, kMaxChunkPairs = 256;

struct DkvParams {
  SparseBackwardProblem problem;
  int chunk_pairs;
  FastDivmod slices, block_tiles, chunks, group_heads;
};

KernelImage dkv_image(DataType type, int slices);

// Hopper's kernels for wide latents.

inline constexpr int kLatentHeads = 64, kLatentKeys = 64;

enum class LatentPass { kInference, kTraining, k8BitCache };

KernelImage latent_forward_image(DataType type, LatentPass pass);
KernelImage latent_backward_image(DataType type);

// The kernels before and after those.

inline constexpr int kHelperWarps = 8;

// Which columns meet in one MMA, or lie in a lane's accumulator.
enum class ColumnOrder {
  kNatural,
  kByLane,  // A lane has eight in a row, as it loads them from global memory.
};

struct HelperParams {
  SparseBackwardProblem problem;
  ColumnOrder order;
};

KernelImage resolve_image();                  // A CTA for each list.
KernelImage combine_image();                  // A warp for each row's slice.
KernelImage preprocess_image(DataType type);  // A warp for 16 query rows.
KernelImage postprocess_image();              // A warp for each key row.

}  // namespace fmha::sparse
