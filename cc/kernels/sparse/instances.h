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

// Kernels for every GPU. A team of warps has 16 heads, and each warp a slice of their columns. The
// teams of a CTA share a list and its gathers.

inline constexpr int kTeamHeads = 16, kSliceColumns = 128, kStepKeys = 16, kMaxCtaWarps = 8;
inline constexpr int kForwardWarpsPerSm = 12;  // As many as registers allow.

struct CtaShape {
  static constexpr int kStages = 2, kSliceBytes = 2 * kStepKeys * kSliceColumns;
  static constexpr int kScaleBytes = kStages * 2 * 4 * kStepKeys;
  static constexpr int kSumBytes = 2 * 4 * kTeamHeads * kStepKeys;  // A warp's part of S and dP.

  int slices, teams;
  int arrays;  // Keys and values, or only latents.

  FMHA_HOST_DEVICE explicit CtaShape(const ForwardProblem& problem)
      : slices(ceil_div(max(problem.head_size, problem.value_size), kSliceColumns)),
        teams(min(ceil_div(problem.group_heads, kTeamHeads), kMaxCtaWarps / slices)),
        arrays(problem.is_mla ? 1 : 2) {}

  FMHA_HOST_DEVICE int staged_slices() const { return kStages * arrays * slices; }
  int heads() const { return teams * kTeamHeads; }
  int warps() const { return teams * slices; }

  KernelImage applied_to(const KernelImage& image) const {
    const size_t bytes =
        staged_slices() * kSliceBytes + kScaleBytes + (slices > 1 ? warps() * kSumBytes : 0);
    return {image.function, 32 * warps(), bytes};
  }
};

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
inline constexpr int kLatentColumns = kMaxMlaHeadSize, kLatentValueColumns = kMaxMlaValueSize;

enum class LatentPass { kInference, kTraining, k8BitCache };

KernelImage latent_forward_image(DataType type, LatentPass pass);
KernelImage latent_backward_image(DataType type);

// The kernels before and after those.

inline constexpr int kHelperWarps = 8, kHelperThreads = 32 * kHelperWarps;

struct HelperParams {
  SparseBackwardProblem problem;
  bool sums_by_slice;  // Whether dP is a sum of the slices' products, or one chain of MMAs.
};

KernelImage resolve_image();                  // A CTA for each list.
KernelImage combine_image();                  // A warp for each row's slice.
KernelImage preprocess_image(DataType type);  // A warp for 16 query rows.
KernelImage postprocess_image();              // A warp for each key row.

}  // namespace fmha::sparse
