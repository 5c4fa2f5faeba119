// What the kernels use of cuda_fp16.h and cuda_bf16.h, so that no toolkit is needed.
#pragma once

#include "runtime/nvrtc/stand_ins/standard.h"

struct __half {
  uint16_t bits;
};

struct __nv_bfloat16 {
  uint16_t bits;
};

struct alignas(4) __half2 {
  uint32_t bits;
};

struct alignas(4) __nv_bfloat162 {
  uint32_t bits;
};

__forceinline__ __half2 __floats2half2_rn(float low, float high) {
  __half2 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair.bits) : "f"(low), "f"(high));
  return pair;
}

__forceinline__ __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  __nv_bfloat162 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair.bits) : "f"(low), "f"(high));
  return pair;
}

__forceinline__ float __low2float(__half2 pair) {
  float value;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}"
      : "=f"(value)
      : "r"(pair.bits));
  return value;
}

__forceinline__ float __high2float(__half2 pair) {
  float value;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}"
      : "=f"(value)
      : "r"(pair.bits));
  return value;
}

__forceinline__ __half __float2half_rn(float value) {
  __half rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
}

__forceinline__ __nv_bfloat16 __float2bfloat16_rn(float value) {
  __nv_bfloat16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
}

__forceinline__ float __half2float(__half number) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(number.bits));
  return value;
}

__forceinline__ float __bfloat162float(__nv_bfloat16 number) {
  return __uint_as_float(uint32_t{number.bits} << 16);
}
