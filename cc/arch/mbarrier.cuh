// Barriers that every GPU from compute capability 8.0 on has. CUTLASS's are for 9.0 and later.
#pragma once

#include <cute/arch/util.hpp>

#include "arch/warp.cuh"

namespace fmha {

class Mbarrier {
 public:
  FMHA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  FMHA_DEVICE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address())
                 : "memory");
  }

  // Arrives once the thread's cp.async copies so far have landed.
  FMHA_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  FMHA_DEVICE void wait(uint32_t phase) {
#if __CUDA_ARCH__ >= 900
#define FMHA_TEST "try_wait"
#else
#define FMHA_TEST "test_wait"
#endif
    for (int is_done = false; !is_done;) {
      asm volatile("{.reg .pred p; mbarrier." FMHA_TEST
                   ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(is_done)
                   : "r"(address()), "r"(phase)
                   : "memory");
    }
#undef FMHA_TEST
    __syncwarp();
  }

 private:
  FMHA_DEVICE uint32_t address() const { return cute::cast_smem_ptr_to_uint(&word_); }

  uint64_t word_;
};

// __syncthreads() for some whole warps. Barrier 0 is that of the CTA.
FMHA_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting at it.
FMHA_DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// `sync_threads` for __syncthreads_or().
FMHA_DEVICE bool sync_threads_or(int barrier, int threads, bool vote) {
  int any;
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.b32 %0, 1, 0, q;}"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(int{vote})
      : "memory");
  return any;
}

}  // namespace fmha
