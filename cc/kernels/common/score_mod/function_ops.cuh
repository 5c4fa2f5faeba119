// The operations of a user's score function, with the meaning that `jax.lax` gives them.
//
// Both passes must round a logit alike, so the compiler may fuse nothing: a product is fused into a
// sum exactly where it is that sum's operand. And nothing here may be a call, such as the slow
// path of a division, since a call makes ptxas serialise wgmma.
#pragma once

#include "arch/numbers.cuh"

namespace fmha::op {

// Not yet rounded.
struct Product {
  float left, right;

  FMHA_DEVICE operator float() const { return __fmul_rn(left, right); }
};

template <class T>
FMHA_DEVICE T from_bits(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(bits);
  } else {
    return static_cast<T>(bits);
  }
}

template <class To, class From>
FMHA_DEVICE To bitcast(From value) {
  if constexpr (std::is_same_v<From, float>) {
    return from_bits<To>(__float_as_uint(value));
  } else {
    return from_bits<To>(value);
  }
}

template <class To, class From>
FMHA_DEVICE To cast(From value) {
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, int>) {
    return __float2int_rz(value);
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, uint32_t>) {
    return __float2uint_rz(value);
  } else {
    return static_cast<To>(value);
  }
}

FMHA_DEVICE float round_to_bfloat16(float a) {
  return unpack<Bfloat16>(pack<Bfloat16>(a, 0), false);
}
FMHA_DEVICE float round_to_float16(float a) { return unpack<Float16>(pack<Float16>(a, 0), false); }

template <class T>
FMHA_DEVICE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

// Floats.

FMHA_DEVICE Product mul(float a, float b) { return {a, b}; }
FMHA_DEVICE float neg(float a) { return -a; }

FMHA_DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
FMHA_DEVICE float add(Product a, float b) { return fmaf(a.left, a.right, b); }
FMHA_DEVICE float add(float a, Product b) { return add(b, a); }
FMHA_DEVICE float add(Product a, Product b) { return add(a, float(b)); }
FMHA_DEVICE float sub(float a, float b) { return add(a, -b); }
FMHA_DEVICE float sub(Product a, float b) { return add(a, -b); }
FMHA_DEVICE float sub(float a, Product b) { return add(a, Product{-b.left, b.right}); }
FMHA_DEVICE float sub(Product a, Product b) { return sub(a, float(b)); }

// One Newton step makes quotients and roots that a float can hold exact, so that `floor` of them is
// right. At zero and infinity it gives NaN, and is left out.
FMHA_DEVICE float refined(float estimate, float remainder, float slope) {
  const float better = fmaf(remainder, slope, estimate);
  return isnan(better) ? estimate : better;
}

FMHA_DEVICE float div(float a, float b) {
  const float inverse = __fdividef(1.f, b), quotient = __fmul_rn(a, inverse);
  return refined(quotient, fmaf(-quotient, b, a), inverse);
}

FMHA_DEVICE float rsqrt(float a) { return rsqrtf(a); }

FMHA_DEVICE float sqrt(float a) {
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(a));
  return refined(root, fmaf(-root, root, a), 0.5f * rsqrtf(a));
}

FMHA_DEVICE float rem(float a, float b) { return fmodf(a, b); }
FMHA_DEVICE float abs(float a) { return fabsf(a); }
FMHA_DEVICE float sign(float a) { return a > 0.f ? 1.f : a < 0.f ? -1.f : a; }

FMHA_DEVICE float min(float a, float b) {
  asm("min.NaN.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FMHA_DEVICE float max(float a, float b) {
  asm("max.NaN.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FMHA_DEVICE float exp(float a) { return fast_exp2(a * kLog2OfE); }
FMHA_DEVICE float exp2(float a) { return fast_exp2(a); }
FMHA_DEVICE float expm1(float a) { return expm1f(a); }
FMHA_DEVICE float log(float a) { return logf(a); }
FMHA_DEVICE float log1p(float a) { return log1pf(a); }
FMHA_DEVICE float tanh(float a) { return fast_tanh(a); }  // As the built-in cap does.
FMHA_DEVICE float logistic(float a) { return __fdividef(1.f, 1.f + fast_exp2(a * -kLog2OfE)); }
FMHA_DEVICE float pow(float a, float b) { return powf(a, b); }
FMHA_DEVICE float cbrt(float a) { return cbrtf(a); }
FMHA_DEVICE float erf(float a) { return erff(a); }
FMHA_DEVICE float floor(float a) { return floorf(a); }
FMHA_DEVICE float ceil(float a) { return ceilf(a); }
FMHA_DEVICE float round_to_even(float a) { return rintf(a); }
FMHA_DEVICE float round_away(float a) { return roundf(a); }

// Cody and Waite's reduction, with 2 pi in three floats. The library's needs local memory.
FMHA_DEVICE float within_a_turn(float a) {
  const float turns = rintf(a * 0x1.45f306p-3f);
  return fmaf(turns, 0x1.ee59dap-48f, fmaf(turns, 0x1.777a5cp-23f, fmaf(turns, -0x1.921fb6p2f, a)));
}

FMHA_DEVICE float cos(float a) { return __cosf(within_a_turn(a)); }

FMHA_DEVICE float sin(float a) {
  // The instruction's error is absolute, so small angles take the series.
  const float angle = within_a_turn(a), square = __fmul_rn(angle, angle);
  const float series =
      fmaf(square, fmaf(square, fmaf(square, -1.f / 5040, 1.f / 120), -1.f / 6), 1.f);
  return square < 0.125f ? __fmul_rn(angle, series) : __sinf(angle);
}

// Integers, which wrap.

// The ptxas of CUDA 13.0 drops the minus in max(max(-a, b), c). Adding a zero that it does not know
// for one costs nothing, and leaves it no bare negation. Grids have one dimension.
FMHA_DEVICE uint32_t unknown_zero() { return blockIdx.y; }

#define FMHA_INTEGER_OP(NAME, PARAMETERS, RESULT)         \
  FMHA_DEVICE int NAME PARAMETERS(int) { return RESULT; } \
  FMHA_DEVICE uint32_t NAME PARAMETERS(uint32_t) { return RESULT; }
#define FMHA_ONE(T) (T a)
#define FMHA_TWO(T) (T a, T b)
FMHA_INTEGER_OP(add, FMHA_TWO, uint32_t(a) + uint32_t(b))
FMHA_INTEGER_OP(sub, FMHA_TWO, uint32_t(a) - uint32_t(b) + unknown_zero())
FMHA_INTEGER_OP(mul, FMHA_TWO, uint32_t(a) * uint32_t(b) + unknown_zero())
FMHA_INTEGER_OP(neg, FMHA_ONE, unknown_zero() - uint32_t(a))
FMHA_INTEGER_OP(abs, FMHA_ONE, a > 0 ? a : neg(a))
FMHA_INTEGER_OP(sign, FMHA_ONE, a > 0 ? 1 : a == 0 ? 0 : -1)
FMHA_INTEGER_OP(min, FMHA_TWO, a < b ? a : b)
FMHA_INTEGER_OP(max, FMHA_TWO, a < b ? b : a)
FMHA_INTEGER_OP(shift_left, FMHA_TWO, __funnelshift_lc(0, a, b))
FMHA_INTEGER_OP(population_count, FMHA_ONE, __popc(a))
FMHA_INTEGER_OP(clz, FMHA_ONE, __clz(a))
#undef FMHA_TWO
#undef FMHA_ONE
#undef FMHA_INTEGER_OP

// By 0 the quotient is all ones and the remainder is `a`, and by -1 the quotient wraps. A choice of
// results would become a branch around the division, so these divide by 1 and mend the result.
FMHA_DEVICE int safe_divisor(int b) { return b == 0 || b == -1 ? 1 : b; }
FMHA_DEVICE uint32_t safe_divisor(uint32_t b) { return b == 0 ? 1 : b; }
FMHA_DEVICE int div(int a, int b) {
  const int quotient = a / safe_divisor(b);
  return (b == -1 ? neg(quotient) : quotient) | -int(b == 0);
}
FMHA_DEVICE uint32_t div(uint32_t a, uint32_t b) { return a / safe_divisor(b) | -uint32_t(b == 0); }
FMHA_DEVICE int rem(int a, int b) { return a % safe_divisor(b) | (b == 0 ? a : 0); }
FMHA_DEVICE uint32_t rem(uint32_t a, uint32_t b) { return a % safe_divisor(b) | (b == 0 ? a : 0); }

FMHA_DEVICE int shift_right(int a, int b) { return a >> min(uint32_t(b), 31u); }
FMHA_DEVICE uint32_t shift_right(uint32_t a, uint32_t b) { return __funnelshift_rc(a, 0, b); }

// Any type that they make sense for.

template <class T>
FMHA_DEVICE T bit_and(T a, T b) {
  return a & b;
}
template <class T>
FMHA_DEVICE T bit_or(T a, T b) {
  return a | b;
}
template <class T>
FMHA_DEVICE T bit_xor(T a, T b) {
  return a ^ b;
}
template <class T>
FMHA_DEVICE T bit_not(T a) {
  return ~a;
}
FMHA_DEVICE bool bit_not(bool a) { return !a; }

template <class T>
FMHA_DEVICE bool eq(T a, T b) {
  return a == b;
}
template <class T>
FMHA_DEVICE bool ne(T a, T b) {
  return a != b;
}
template <class T>
FMHA_DEVICE bool lt(T a, T b) {
  return a < b;
}
template <class T>
FMHA_DEVICE bool le(T a, T b) {
  return a <= b;
}

// The chain rule. A hidden pair's gradient is zero, and its derivative may be anything.
FMHA_DEVICE float chain(float gradient, float derivative) {
  return gradient == 0.f ? 0.f : gradient * derivative;
}

}  // namespace fmha::op
