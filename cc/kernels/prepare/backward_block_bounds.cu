// Finds each M block's key bounds from the row table. core/problem/block_bounds.h says why.
#include "arch/warp_search.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

constexpr int kThreads = BlockBoundsParams::kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    backward_block_bounds(const __grid_constant__ BlockBoundsParams params) {
  const BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  const auto [element, block] =
      params.query_blocks.divmod(blockIdx.x * BlockBoundsParams::kWarps + warp_index());
  if (element >= forward.batch) return;
  const Visibility bounds = problem.bounds(element);
  const RowInfo* const rows = forward.options.rows + int64_t{element} * forward.queries;
  const Range tokens = {block * params.block_m, (block + 1) * params.block_m};
  MBlockBounds& target =
      problem.block_bounds.blocks[int64_t{element} * problem.block_bounds.query_blocks + block];
  TileHull* const hulls =
      problem.block_bounds.hulls + int64_t{element} * problem.block_bounds.key_tiles;
  const TileHull own = TileHull::of(block);

  for (int interval = 0; interval < kIntervalCount; ++interval) {
    KeyBounds key_bounds =
        key_bounds_of(rows, bounds.live_part(tokens), interval, bounds.live_keys());
    // Unlike in the forward pass, dead rows would add to the others' results.
    if (tokens.end > bounds.query_length) key_bounds.all = {};
    if (lane_index() == 0) target.intervals[interval] = key_bounds;
    const int end = ceil_div(key_bounds.any.end, params.block_n);
    for (int tile = key_bounds.any.begin / params.block_n + lane_index(); tile < end;
         tile += kWarpSize) {
      atomicMax(&hulls[tile].end, own.end);
      atomicMax(&hulls[tile].first_inverted, own.first_inverted);
    }
  }
}

}  // namespace

KernelImage block_bounds_image() { return image_of(&backward_block_bounds, kThreads); }

}  // namespace fmha::prepare
