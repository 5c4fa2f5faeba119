// Sums in global memory, and counts that order the writes of different blocks.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

FMHA_DEVICE int read_count(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

FMHA_DEVICE void write_count(int* count, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
}

FMHA_DEVICE void wait_for_count(const int* count, int value) {
  while (read_count(count) != value) {
  }
}

// Afterwards, this thread's bulk copies come after those that the count stands for.
FMHA_DEVICE void wait_for_copies(const int* count, int value) {
  wait_for_count(count, value);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Sets the count once all this thread's bulk copies have been written.
FMHA_DEVICE void set_count_after_copies(int* count, int value) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  write_count(count, value);
}

// Adds one to the count once the whole warp's writes are done.
FMHA_DEVICE void count_warp_after_writes(int* count) {
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
  }
}

// These do not wait for the sum. A predicate, unlike a branch, keeps the caller's loop convergent.
FMHA_DEVICE void add_if(bool condition, float* sum, float term) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2;}" ::"r"(int{condition}),
      "l"(sum), "f"(term));
}

FMHA_DEVICE void add_four(float* sums, float4 terms) {
#if __CUDA_ARCH__ < 900
  add_if(true, sums, terms.x), add_if(true, sums + 1, terms.y);
  add_if(true, sums + 2, terms.z), add_if(true, sums + 3, terms.w);
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms.x),
               "f"(terms.y), "f"(terms.z), "f"(terms.w));
#endif
}

}  // namespace fmha
