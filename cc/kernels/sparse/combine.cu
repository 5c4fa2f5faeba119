// Merges the partials of split lists. Lane `i` knows the weight of split `i`.
#include <cfloat>

#include "arch/block_scan.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "kernels/common/tile/lse.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {
namespace {

__global__ void __launch_bounds__(kHelperThreads)
    sparse_combine(const __grid_constant__ ForwardParams params) {
  static_assert(SparseProblem::kMaxSplits == kWarpSize);
  const SparseProblem& problem = params.problem;
  const ForwardProblem& attention = problem.attention;
  const int slices = ceil_div(attention.value_size, kSliceColumns), rows = problem.rows();
  const int warp = blockIdx.x * kHelperWarps + threadIdx.x / kWarpSize;
  const int row = warp / slices, slice = warp % slices;
  wait_for_prior_kernel();
  if (row >= rows) return;
  const int splits = params.scheduler.splits();
  const Partials partials = Partials::of(problem, splits);
  const int own = lane_index() * rows + row;
  const Lse lse =
      lane_index() < splits ? Lse{partials.lse[own], partials.lse_low[own]} : Lse{-INFINITY};
  Lse largest = max_lse(Lse{-FLT_MAX}, lse);
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    largest = max_lse(largest, shuffled(largest, [&](uint32_t word) {
                        return __shfl_xor_sync(kAllLanes, word, bit);
                      }));
  }
  largest = from_lane(largest, 0);
  const float weight = lse.high == -INFINITY ? 0.f : __expf(lse - largest);
  const float total = from_lane(warp_inclusive_scan(weight), kWarpSize - 1);
  const float share = total == 0.f ? 0.f : __fdividef(weight, total);
  if (slice == 0 && lane_index() == 0) attention.lse[row] = (largest + __logf(total)).high;

  const int column = slice * kSliceColumns + 4 * lane_index();
  const bool exists = column < attention.value_size;
  float sums[4] = {};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const int64_t index = (int64_t{split} * rows + row) * attention.value_size;
    const auto part = Vector<float, 4>::load_once(partials.out + index + (exists ? column : 0));
    const float factor = __shfl_sync(kAllLanes, share, split);
#pragma unroll
    for (int each = 0; each < 4; ++each) sums[each] = fmaf(factor, part[each], sums[each]);
  }
  if (exists) {
    store_rounded(attention.out_type, attention.out, int64_t{row} * attention.value_size + column,
                  sums);
  }
}

}  // namespace

KernelImage combine_image() { return image_of(sparse_combine, kHelperThreads); }

}  // namespace fmha::sparse
