// Atomic adds to global memory, and the semaphores that order the writes of different CTAs.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

FMHA_DEVICE int semaphore_load(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

FMHA_DEVICE void semaphore_store(int* count, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
}

FMHA_DEVICE void semaphore_wait(const int* count, int value) {
  while (semaphore_load(count) != value) {
  }
}

// With a vote, the compiler sees that the lanes stay together.
FMHA_DEVICE void semaphore_wait_as_warp(const int* count, int value) {
  while (any_lane(semaphore_load(count) != value)) {
  }
}

FMHA_DEVICE void fence_global_proxy_async() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Afterwards, this thread's TMA copies are ordered after those that the semaphore stands for.
FMHA_DEVICE void semaphore_wait_for_tma(const int* count, int value) {
  semaphore_wait(count, value);
  fence_global_proxy_async();
}

// Sets the semaphore once all this thread's TMA stores have been written.
FMHA_DEVICE void semaphore_store_after_tma(int* count, int value) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  semaphore_store(count, value);
}

FMHA_DEVICE void semaphore_add(int* count, int term) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(count), "r"(term) : "memory");
}

// Adds one to the semaphore once all this thread's TMA stores have been written.
FMHA_DEVICE void semaphore_arrive_after_tma(int* count) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  semaphore_add(count, 1);
}

// Adds one to the semaphore once the whole warp's writes are done.
FMHA_DEVICE void semaphore_arrive_warp(int* count) {
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) semaphore_add(count, 1);
}

// Atomic adds that return no value, so nothing waits for them. A predicate, unlike a branch, keeps
// the caller's loop convergent.
FMHA_DEVICE void red_add_if(bool condition, float* sum, float term) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2;}" ::"r"(int{condition}),
      "l"(sum), "f"(term));
}

// From compute capability 9.0 on.
FMHA_DEVICE void red_add2_if(bool condition, float* sums, float2 terms) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3};}" ::"r"(
          int{condition}),
      "l"(sums), "f"(terms.x), "f"(terms.y));
}

FMHA_DEVICE void red_add_if(bool condition, int64_t* sum, int64_t term) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.u64 [%1], %2;}" ::"r"(int{condition}),
      "l"(sum), "l"(term));
}

// The largest float, where NaN is above all. Words with all bits set are below all.
FMHA_DEVICE void atomic_max(float* largest, float value) {
  const int bits = __float_as_int(value != value ? fabsf(value) : value);
  if (bits >= 0) {
    atomicMax(reinterpret_cast<int*>(largest), bits);
  } else {
    atomicMin(reinterpret_cast<uint32_t*>(largest), static_cast<uint32_t>(bits));
  }
}

FMHA_DEVICE void red_add4(float* sums, float4 terms) {
#if __CUDA_ARCH__ < 900
  red_add_if(true, sums, terms.x), red_add_if(true, sums + 1, terms.y);
  red_add_if(true, sums + 2, terms.z), red_add_if(true, sums + 3, terms.w);
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms.x),
               "f"(terms.y), "f"(terms.z), "f"(terms.w));
#endif
}

}  // namespace fmha
