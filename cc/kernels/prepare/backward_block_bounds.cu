// Sums up a table of rows for the backward pass. core/problem/block_bounds.h says how.
#include "arch/warp_search.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

constexpr int kThreads = SightParameters::kWarps * kWarpThreads;

__global__ void __launch_bounds__(kThreads)
    backward_block_sights(const __grid_constant__ SightParameters parameters) {
  const BackwardProblem& problem = parameters.problem;
  const ForwardProblem& forward = problem.forward;
  const auto [element, block] =
      parameters.query_blocks.divide(blockIdx.x * SightParameters::kWarps + warp_index());
  if (element >= forward.batch) return;
  const Visibility bounds = problem.bounds(element);
  const RowFacts* const rows = forward.options.rows + int64_t{element} * forward.queries;
  const Range tokens = {block * parameters.block_queries, (block + 1) * parameters.block_queries};
  BlockSight& target =
      problem.sights.blocks[int64_t{element} * problem.sights.query_blocks + block];
  TileHull* const hulls = problem.sights.hulls + int64_t{element} * problem.sights.key_tiles;
  const TileHull own = TileHull::of(block);

  for (int part = 0; part < kPartCount; ++part) {
    Sight sight = sight_of(rows, bounds.live_part(tokens), part, bounds.live_keys());
    // Unlike in the forward pass, dead rows would add to the others' results.
    if (tokens.end > bounds.query_length) sight.all = {};
    if (lane_index() == 0) target.parts[part] = sight;
    const int end = divide_rounding_up(sight.any.end, parameters.tile_keys);
    for (int tile = sight.any.begin / parameters.tile_keys + lane_index(); tile < end;
         tile += kWarpThreads) {
      atomicMax(&hulls[tile].end, own.end);
      atomicMax(&hulls[tile].first_inverted, own.first_inverted);
    }
  }
}

}  // namespace

KernelImage block_sights_image() { return image_of(&backward_block_sights, kThreads); }

}  // namespace fmha::prepare
