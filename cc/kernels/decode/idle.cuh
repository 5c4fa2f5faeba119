// Writes the rows of the decode kernel's sequences that see no key, and so have no tile.
#pragma once

#include "arch/warp.cuh"
#include "kernels/decode/instances.h"

namespace fmha::decode {

// Each sequence goes to one of the grid's warps that call this, those of the last CTAs first.
FMHA_DEVICE void write_idle_sequences(const Params& params, int warp, int warps) {
  const ForwardProblem& problem = params.problem;
  const DecodeBatch& batch = params.batch;
  const int row_chunks = problem.value_size * bytes_of(problem.out_type) / sizeof(uint4);
#pragma unroll 1
  for (int sequence = batch.sequences.begin + (warp + 1) * gridDim.x - 1 - blockIdx.x;
       sequence < batch.sequences.end; sequence += warps * gridDim.x) {
    const DecodeSequence work = batch.at(problem, sequence);
    if (!work.keys.empty()) continue;
    const int element = problem.element_of(sequence), rows = work.queries * problem.query_heads;
    const int64_t first = problem.row_index(element, work.first_query, 0);
#pragma unroll 1
    for (int row = lane_index(); row < rows; row += kWarpSize) {
      const auto [key_head, head] = batch.group_heads.divmod(row % problem.query_heads);
      problem.lse[first + row] = params.step.options.sinks.at(element, key_head, head, -INFINITY);
    }
#pragma unroll 1
    for (int chunk = lane_index(); chunk < rows * row_chunks; chunk += kWarpSize)
      static_cast<uint4*>(problem.out)[first * row_chunks + chunk] = {};
  }
}

}  // namespace fmha::decode
