// Stashes float32 fragments in shared memory, as the registers hold them.
#pragma once

#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// These move the last `kQuads` times four values. `memory(index)` gives the thread's own `float4`s.

template <int kQuads, int kColumns, class Memory>
FMHA_DEVICE void stash(const Fragment<kColumns>& fragment, Memory memory) {
#pragma unroll
  for (int index = 0; index < kQuads; ++index) {
    const float* values = fragment.values + 4 * (kColumns / 8 - kQuads + index);
    memory(index) = float4{values[0], values[1], values[2], values[3]};
  }
}

template <int kQuads, int kColumns, class Memory>
FMHA_DEVICE void unstash(Fragment<kColumns>& fragment, Memory memory) {
#pragma unroll
  for (int index = 0; index < kQuads; ++index) {
    const float4 four = memory(index);
    float* values = fragment.values + 4 * (kColumns / 8 - kQuads + index);
    values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
  }
}

}  // namespace fmha
