// Fills `ResolvedLists`. The scheduler has a tile for each list.
#include "arch/block_scan.cuh"
#include "arch/dependent_launch.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {
namespace {

__global__ void __launch_bounds__(kHelperThreads)
    sparse_resolve(const __grid_constant__ ForwardParams params) {
  allow_next_kernel();
  constexpr int kEach = 8;  // A thread's loads overlap.
  const KeyList list(params.problem, params.scheduler.tile_at(blockIdx.x));
  const int end = list.visible.empty() ? 0 : params.resolved.positions;
  int* const target = params.resolved.rows_of(blockIdx.x);
  int count = 0, has_bad_page = false;
  for (int first = 0; first < end; first += kHelperThreads * kEach) {
    int keys[kEach], rows[kEach], own = 0;
#pragma unroll
    for (int index = 0; index < kEach; ++index) {
      const int position = end - 1 - (first + threadIdx.x * kEach + index);
      keys[index] = list.key_at(position, list.entry_at(position, {0, end}));
    }
#pragma unroll
    for (int index = 0; index < kEach; ++index) rows[index] = list.row_of(keys[index]);
#pragma unroll
    for (int index = 0; index < kEach; ++index) {
      own += rows[index] != KeyList::kNone;
      has_bad_page |= keys[index] != KeyList::kNone && rows[index] == KeyList::kNone;
    }
    const Scan<int> scan = block_inclusive_scan(own);
    int place = count + scan.inclusive - own;
#pragma unroll
    for (const int row : rows) {
      if (row != KeyList::kNone) target[place++] = row;
    }
    count += scan.total;
    has_bad_page = __syncthreads_or(has_bad_page);
  }
  if (threadIdx.x == 0)
    params.resolved.headers[blockIdx.x] = {count, list.has_sequence, has_bad_page != 0};
}

}  // namespace

KernelImage resolve_image() { return image_of(sparse_resolve, kHelperThreads); }

}  // namespace fmha::sparse
