// Holds part of a warpgroup's Q in registers.
#pragma once

#include "arch/ldmatrix.cuh"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// Loads the first columns as an A operand. QK then reads less of shared memory.
template <int kWords, class QueryTile>
FMHA_DEVICE void load_q_to_regs(uint32_t (&words)[kWords], const QueryTile& queries) {
  const uint32_t thread = opaque(threadIdx.x) % kWarpgroupThreads;
  const LanePlace place(queries, thread / kWarpSize * kWarpRows + thread % 16, thread / 16 % 2 * 8);
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step)
    ldmatrix<false>(reinterpret_cast<uint32_t (&)[4]>(words[4 * step]), place.plus(0, 16 * step));
}

}  // namespace fmha
