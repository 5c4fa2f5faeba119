// Prefix sums (scans) over a warp or a CTA, in a fixed order. All threads call these.
#pragma once

#include "arch/warp.cuh"

namespace fmha {

inline constexpr int kMaxCtaThreads = kWarpSize * kWarpSize;

FMHA_DEVICE int block_warps() { return blockDim.x / kWarpSize; }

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
FMHA_DEVICE T warp_inclusive_scan(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other =
        shuffled(value, [&](uint32_t word) { return __shfl_up_sync(kAllLanes, word, distance); });
    if (lane_index() >= distance) value = other + value;
  }
  return value;
}

template <class T>
struct Scan {
  T inclusive, total;
};

// A barrier must come between two calls with the same `T`.
template <class T>
FMHA_DEVICE Scan<T> block_inclusive_scan(T value) {
  __shared__ T warp_totals[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  value = warp_inclusive_scan(value);
  if (block_warps() == 1) return {value, from_lane(value, kWarpSize - 1)};
  if (lane_index() == kWarpSize - 1) warp_totals[warp] = value;
  __syncthreads();
  const T through =
      warp_inclusive_scan(lane_index() < block_warps() ? warp_totals[lane_index()] : T{});
  const T before = from_lane(through, warp - 1);
  return {warp == 0 ? value : before + value, from_lane(through, kWarpSize - 1)};
}

}  // namespace fmha
