// Moves a few consecutive elements between memory and float32 registers, in one access.
#pragma once

#include "arch/numbers.cuh"
#include "core/data_type.h"

namespace fmha {

// Either one element or 16 bytes of them. It stays packed until it is read, so that the next load
// need not wait for this one.
template <class Element, int kCount>
struct Vector {
  static_assert(kCount == 1 || kCount * sizeof(Element) == sizeof(uint4));
  using Bits = std::conditional_t<kCount == 1, Element, uint4>;

  Bits bits;

  static FMHA_DEVICE Vector load(const Element* first) {
    return {*reinterpret_cast<const Bits*>(first)};
  }

  // Bypasses L1, for data that no other thread of the CTA reads.
  static FMHA_DEVICE Vector load_once(const Element* first) {
    return {__ldcg(reinterpret_cast<const Bits*>(first))};
  }

  FMHA_DEVICE void clear_if(bool condition) { bits = condition ? Bits{} : bits; }

  FMHA_DEVICE float operator[](int index) const {
    if constexpr (kCount == 1) {
      return bits;
    } else {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
      if constexpr (std::is_same_v<Element, float>) {
        return __uint_as_float(words[index]);
      } else {
        return unpack<Element>(words[index / 2], index % 2);
      }
    }
  }
};

template <class Element, int kCount>
FMHA_DEVICE void store_rounded(Element* first, const float (&values)[kCount]) {
  const auto pair = [&](int index) { return pack<Element>(values[index], values[index + 1]); };
  if constexpr (kCount == 1) {
    *first = values[0];
  } else if constexpr (std::is_same_v<Element, float>) {
#pragma unroll
    for (int index = 0; index < kCount; index += 4) {
      *reinterpret_cast<float4*>(first + index) = {values[index], values[index + 1],
                                                   values[index + 2], values[index + 3]};
    }
  } else if constexpr (kCount == 4) {
    *reinterpret_cast<uint2*>(first) = {pair(0), pair(2)};
  } else {
    *reinterpret_cast<uint4*>(first) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

template <int kCount>
FMHA_DEVICE void store_rounded(DataType type, void* array, int64_t index,
                               const float (&values)[kCount]) {
  if (type == DataType::kBfloat16) {
    store_rounded(static_cast<Bfloat16*>(array) + index, values);
  } else if (type == DataType::kFloat16) {
    store_rounded(static_cast<Float16*>(array) + index, values);
  } else {
    store_rounded(static_cast<float*>(array) + index, values);
  }
}

}  // namespace fmha
