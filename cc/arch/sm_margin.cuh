// Leaves SMs free for collectives, in persistent kernels with several CTAs on each SM.
//
// A smaller grid would still reach every SM, and a collective's CTA needs a whole one.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

// Whether the CTA should claim no more tiles. Threads vote on it, since a CTA may be moved. The
// last CTA always stays, so all tiles get done wherever the CTAs run.
FMHA_DEVICE bool vacates_sm(int sm_margin) {
  int sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  return sm < sm_margin && blockIdx.x + 1 < gridDim.x;
}

}  // namespace fmha
