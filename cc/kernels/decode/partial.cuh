// What the decode kernel's epilogue merges.
#pragma once

#include <cfloat>

#include "arch/warp.cuh"
#include "core/scheduler/decode_schedule.h"

namespace fmha::decode {

// Some columns of a row, over some of its keys.
template <int kVectorCount>
struct Partial {
  static constexpr int kVectors = kVectorCount;

  RowState state = {-FLT_MAX, 0.f};
  float4 out[kVectors] = {};

  // Merges `count` of them, in an order that depends on nothing else. `load(index)` gives one.
  template <int kMany, class Load>
  static FMHA_DEVICE Partial merged(int count, Load load) {
    Partial total;
    if (kMany <= 2 || count <= 2) {
      total.template add_some<2>(0, count, load);
    } else {
#pragma unroll 1
      for (int first = 0; first < count; first += kMany)
        total.template add_some<kMany>(first, count, load);
    }
    return total;
  }

 private:
  // All their loads are in flight at once. Those past the last read it again, and count for
  // nothing.
  template <int kCount, class Load>
  FMHA_DEVICE void add_some(int first, int count, Load load) {
    Partial parts[kCount];
    const Partial before = *this;
#pragma unroll
    for (int index = 0; index < kCount; ++index) parts[index] = load(min(first + index, count - 1));
    *this = {{state.max, 0.f}};
#pragma unroll
    for (const Partial& part : parts) state.max = fmaxf(state.max, part.state.max);
    if (first > 0) add(before);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (first + index < count) add(parts[index]);
    }
  }

  FMHA_DEVICE void add(const Partial& other) {
    const float weight = __expf(other.state.max - state.max);
    state.sum = fmaf(weight, other.state.sum, state.sum);
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      const float4 terms = other.out[index], sums = out[index];
      out[index] = {fmaf(weight, terms.x, sums.x), fmaf(weight, terms.y, sums.y),
                    fmaf(weight, terms.z, sums.z), fmaf(weight, terms.w, sums.w)};
    }
  }
};

}  // namespace fmha::decode
