// The types of an 8-bit KV cache, which kernels tell apart at run time.
#pragma once

#include "arch/numbers.cuh"
#include "core/data_type.h"

namespace fmha {

template <class T>
struct TypeTag {
  using Type = T;
};

// Calls `visit` with the tag of an 8-bit type.
template <class Visit>
FMHA_DEVICE void with_byte_type(DataType type, Visit visit) {
  if (type == DataType::kE4m3) {
    visit(TypeTag<E4m3>{});
  } else if (type == DataType::kE5m2) {
    visit(TypeTag<E5m2>{});
  } else {
    visit(TypeTag<Int8>{});
  }
}

// Bytes `kLow` and `kHigh` of a word as a pair of float16, which holds all three types exactly and
// takes the fewest instructions to reach.
template <class Byte, int kLow, int kHigh>
FMHA_DEVICE uint32_t to_float16(uint32_t word) {
  if constexpr (std::is_same_v<Byte, E5m2>) {
    return __byte_perm(word, 0, 0x0404 | kLow << 4 | kHigh << 12);
  } else if constexpr (std::is_same_v<Byte, Int8>) {
    // From 1024 on, the last bit of a float16 is worth one.
    const uint32_t biased = __byte_perm(word ^ 0x80808080, 0x64, 0x4040 | kLow | kHigh << 8);
    return fma_pairs<Float16>(biased, 0x3c003c00, 0xe480e480);  // Less 1024 + 128.
  } else {
#if __CUDA_ARCH__ >= 890
    static_assert(kHigh == kLow + 1 ? kLow % 2 == 0 : kHigh == kLow + 2);
    // Two calls for the same word share the permutation.
    const uint32_t pairs = kHigh == kLow + 1 ? word : __byte_perm(word, 0, 0x3120);
    uint16_t low, high;
    uint32_t halves;
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(low), "=h"(high)
        : "r"(pairs));  // Unlike a shift, it is free.
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(kLow > 0 ? high : low));
    return halves;
#else
    return widen_bytes<Float16, E4m3>(__byte_perm(word, 0, kLow | kHigh << 8), false);
#endif
  }
}

}  // namespace fmha
