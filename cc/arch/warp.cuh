// Warp primitives: lane indices, votes, and shuffles within a quad of four lanes.
#pragma once

#include <cstdint>

#define FMHA_DEVICE __device__ __forceinline__
// For lambdas that hold a user's score function, which may be long enough to become a call.
#define FMHA_INLINE __attribute__((always_inline))

namespace fmha {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
inline constexpr uint32_t kAllLanes = ~0u;

FMHA_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that all lanes agree, so that it can use uniform registers.
FMHA_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// Hides where a value comes from. What follows from it is then worked out on the spot, and not
// before the loops around it, where it would hold registers or spill.
FMHA_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// These two are worked out on the spot.
FMHA_DEVICE uint32_t thread_in_warpgroup() { return opaque(threadIdx.x) % kWarpgroupThreads; }
FMHA_DEVICE int warp_in_warpgroup() { return thread_in_warpgroup() / kWarpSize; }

FMHA_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

FMHA_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

FMHA_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// For shared memory. One thread would take a register for each word.
template <class T>
FMHA_DEVICE void copy_with_warp(T& target, const T& source) {
  static_assert(sizeof(T) <= kWarpSize * sizeof(uint4) && alignof(T) == sizeof(uint4));
  __syncwarp();
  if (lane_index() < sizeof(T) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&target)[lane_index()] =
        reinterpret_cast<const uint4*>(&source)[lane_index()];
  }
  __syncwarp();
}

// Word w of the quad's lane q becomes word q of its lane w.
FMHA_DEVICE void quad_transpose(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? other : words[low];
      words[low + bit] = upper ? words[low + bit] : other;
    }
  }
}

}  // namespace fmha
