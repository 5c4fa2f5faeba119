// Sums over all threads of a block, in a fixed order. All threads call these.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

inline constexpr int kMostBlockThreads = kWarpThreads * kWarpThreads;

FMHA_DEVICE int block_warps() { return blockDim.x / kWarpThreads; }

// For any struct of 32-bit words.
template <class T, class Shuffle>
FMHA_DEVICE T shuffled(const T& value, Shuffle shuffle) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = shuffle(word);
  T result;
  memcpy(&result, words, sizeof(T));
  return result;
}

template <class T>
FMHA_DEVICE T from_lane(const T& value, int lane) {
  return shuffled(value, [&](uint32_t word) { return __shfl_sync(kAllLanes, word, lane); });
}

// The sum over this lane and those before it.
template <class T>
FMHA_DEVICE T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T other =
        shuffled(value, [&](uint32_t word) { return __shfl_up_sync(kAllLanes, word, distance); });
    if (lane_index() >= distance) value = other + value;
  }
  return value;
}

template <class T>
struct RunningSum {
  T through_own, total;
};

// A barrier must come between two calls with the same `T`.
template <class T>
FMHA_DEVICE RunningSum<T> block_running_sum(T value) {
  __shared__ T warp_totals[kWarpThreads];
  const int warp = threadIdx.x / kWarpThreads;
  value = warp_running_sum(value);
  if (block_warps() == 1) return {value, from_lane(value, kWarpThreads - 1)};
  if (lane_index() == kWarpThreads - 1) warp_totals[warp] = value;
  __syncthreads();
  const T through =
      warp_running_sum(lane_index() < block_warps() ? warp_totals[lane_index()] : T{});
  const T before = from_lane(through, warp - 1);
  return {warp == 0 ? value : before + value, from_lane(through, kWarpThreads - 1)};
}

}  // namespace fmha
