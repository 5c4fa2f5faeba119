// Element types and their conversions (FP16, BF16, TF32, FP8, INT8), and the special-function unit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "arch/warp.cuh"

namespace fmha {

using Float16 = __half;
using Bfloat16 = __nv_bfloat16;
// These only ever come four to a register.
struct E4m3;
struct E5m2;
struct Int8;
// A float of which the tensor cores read the upper 19 bits.
using Tf32 = float;

inline constexpr float kLog2OfE = 1.4426950408889634f;
inline constexpr float kLogOf2 = 0.6931471805599453f;

// Rounds two floats into one register.
template <class Element>
FMHA_DEVICE uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Element>
FMHA_DEVICE float unpack(uint32_t pair, bool high) {
  if constexpr (std::is_same_v<Element, Float16>) {
    const __half2 halves = reinterpret_cast<const __half2&>(pair);
    return high ? __high2float(halves) : __low2float(halves);
  } else {
    return __uint_as_float(high ? pair & 0xffff0000u : pair << 16);
  }
}

// `pack<Float16>`, where negative numbers become zero.
FMHA_DEVICE uint32_t pack_nonnegative_halves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Of pairs of unsigned 16-bit integers. It needs compute capability 9.0.
FMHA_DEVICE uint32_t max_of_halves(uint32_t first, uint32_t second) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

// Left to itself, an MMA would truncate.
FMHA_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Rounds two floats into the low half of a register, with saturation.
FMHA_DEVICE uint16_t pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  // The kernels that all GPUs share are built for 8.0, and so come here on Hopper too.
  // Adding a number whose last bit is worth one step of e4m3 does the rounding. Over 256, the
  // result is a float16 with the same fields, subnormal or not.
  const auto rounded = [](float value) {
    const float size = fabsf(value) > 448.f ? 448.f : fabsf(value);
    const float power = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 0x1p-6f);
    return __fsub_rn(fmaf(power, 0x1p20f, size), power * 0x1p20f) * 0x1p-8f;
  };
  const uint32_t sizes = pack<Float16>(rounded(low), rounded(high)) << 1;
  const uint32_t signs = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x73);
  return (__byte_perm(sizes, 0, 0x31) & 0x7f7f) | (signs & 0x8080);
#endif
}

FMHA_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(word)
      : "h"(pack_e4m3(first, second)), "h"(pack_e4m3(third, fourth)));
  return word;
}

// The same for int8, where NaN becomes zero.
FMHA_DEVICE uint32_t pack_int8(float first, float second, float third, float fourth) {
  const auto whole = [](float value) { return ::min(::max(__float2int_rn(value), -127), 127); };
  return __byte_perm(__byte_perm(whole(first), whole(second), 0x40),
                     __byte_perm(whole(third), whole(fourth), 0x40), 0x5410);
}

// a * b + c, for pairs.
template <class Element>
FMHA_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<Element, Float16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Zero unless some element of the word is NaN or infinite: only then does one more carry out of it.
template <class Element>
FMHA_DEVICE uint32_t non_finite_bits(uint32_t word) {
  if constexpr (std::is_same_v<Element, E4m3>) {
    return (word & 0x7f7f7f7f) + 0x01010101 & 0x80808080;
  } else if constexpr (std::is_same_v<Element, E5m2>) {
    return (word & 0x7c7c7c7c) + 0x04040404 & 0x80808080;
  } else if constexpr (std::is_same_v<Element, Int8>) {
    return 0;
  } else if constexpr (std::is_same_v<Element, Tf32>) {
    return (word & 0x7fffffff) + 0x00800000 & 0x80000000;
  } else {
    constexpr uint32_t kExponentOne = std::is_same_v<Element, Float16> ? 0x04000400 : 0x00800080;
    return (word & 0x7fff7fff) + kExponentOne & 0x80008000;
  }
}

template <class Element>
FMHA_DEVICE uint32_t non_finite_bits(uint4 words) {
  return non_finite_bits<Element>(words.x) | non_finite_bits<Element>(words.y) |
         non_finite_bits<Element>(words.z) | non_finite_bits<Element>(words.w);
}

// Bytes 0 and 2 of a word, or bytes 1 and 3, as a pair of 16-bit elements. It is exact.
template <class Element, class Byte>
FMHA_DEVICE uint32_t widen_bytes(uint32_t word, bool odd) {
  if constexpr (std::is_same_v<Byte, Int8>) {
    return pack<Element>(static_cast<int8_t>(word >> 8 * odd),
                         static_cast<int8_t>(word >> (16 + 8 * odd)));
  } else if constexpr (std::is_same_v<Byte, E5m2>) {
    const uint32_t halves = (odd ? word : word << 8) & 0xff00ff00;  // It is float16, cut short.
    if constexpr (std::is_same_v<Element, Float16>) return halves;
    return pack<Element>(unpack<Float16>(halves, false), unpack<Float16>(halves, true));
  } else {
    // The fields move into place, and a multiplication makes up for the exponent's larger bias.
    constexpr bool kIsHalf = std::is_same_v<Element, Float16>;
    constexpr int kShift = kIsHalf ? 7 : 4;
    constexpr uint32_t kMagnitudes = 0x007f007f << kShift;
    constexpr uint32_t kBiasFactor = kIsHalf ? 0x5c005c00 : 0x7b807b80;  // 2^8, 2^120
    uint32_t sign_extended, nans;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "r"(odd ? 0xb391 : 0xa280));
    const uint32_t fields = sign_extended << kShift & (0x80008000 | kMagnitudes);
    // e4m3's NaN has the largest magnitude. A true outcome is all ones, which is NaN too.
    asm("{.reg .b32 sizes; abs.f16x2 sizes, %1; set.eq.u32.f16x2 %0, sizes, %2;}"
        : "=r"(nans)
        : "r"(fields), "r"(kMagnitudes));
    return fma_pairs<Element>(fields, kBiasFactor, nans);
  }
}

// (count * 2^-149) * b + c, for a count below 2^24. The compiler's own would flush it to zero.
FMHA_DEVICE float fma_subnormal(uint32_t count, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(__uint_as_float(count)), "f"(b));
  return c;
}

// One instruction, whatever the compiler's options.
FMHA_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FMHA_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Fills the halves of a word with the highest bits of one byte of `low` and of `high`.
FMHA_DEVICE uint32_t signs_as_halves(uint32_t low, uint32_t high, int byte) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(halves) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return halves;
}

}  // namespace fmha
