// Programmatic dependent launch (PDL): a kernel starts while the one before it still runs.
//
// A kernel that may be launched so must call `wait_for_prior_kernel` before it ends, even if it
// needs no result. Otherwise it could end first, and the next one would wait for neither.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

// The next kernel may start once every CTA has called this, or has ended.
FMHA_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the kernel before has ended and its writes are visible.
FMHA_DEVICE void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace fmha
