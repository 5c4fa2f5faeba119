// Turns varlen offsets into a range for each row, for the backward pass.
#include "arch/block_scan.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

// The grid is [CTAs for each batch element, batch elements at a time].
__global__ void __launch_bounds__(kMaxCtaThreads)
    backward_row_ranges(const __grid_constant__ BackwardProblem problem) {
  const ForwardProblem& forward = problem.forward;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int element = blockIdx.y; element < forward.batch; element += gridDim.y) {
    // Falling offsets would give tickets that are never reached. They leave every row empty
    // instead.
    bool falls = false;
    for (int index = threadIdx.x; index < forward.sequences.value(); index += blockDim.x) {
      falls |= forward.span_at(element, index).falls();
    }
    RowRanges::Totals totals{};
    if (!__syncthreads_or(falls)) {
      totals = {forward.query_offsets.total(element), forward.key_offsets.total(element)};
    }
    if (thread == 0) problem.ranges.totals[element] = totals;
    for (int row = thread; row < totals.queries + totals.keys; row += threads) {
      if (row < totals.queries) {
        problem.ranges.fill_query(forward, element, row);
      } else {
        problem.ranges.fill_key(forward, element, row - totals.queries);
      }
    }
  }
}

}  // namespace

KernelImage row_ranges_image() { return image_of(&backward_row_ranges, kMaxCtaThreads); }

}  // namespace fmha::prepare
