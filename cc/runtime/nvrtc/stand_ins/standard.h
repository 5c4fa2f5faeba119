// What the kernels and CUTLASS use of the standard library, which NVRTC lacks.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)

namespace std {

using ::ceil;

template <class T>
T gcd(T a, T b);  // Only the host calls it.

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class T>
inline constexpr bool is_same_v<T, T> = true;

template <bool kCondition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool kCondition, class Then, class Else>
using conditional_t = typename conditional<kCondition, Then, Else>::type;

template <class T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
  constexpr T operator()() const { return kValue; }
  constexpr operator T() const { return kValue; }
};
template <bool kValue>
using bool_constant = integral_constant<bool, kValue>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class T, T... kValues>
struct integer_sequence {};
template <size_t... kIndices>
using index_sequence = integer_sequence<size_t, kIndices...>;

template <class T, size_t kCount, T... kTail>
struct Counting : Counting<T, kCount - 1, T{kCount - 1}, kTail...> {};
template <class T, T... kTail>
struct Counting<T, 0, kTail...> {
  using type = integer_sequence<T, kTail...>;
};
template <class T, T kCount>
using make_integer_sequence = typename Counting<T, kCount>::type;
template <size_t kCount>
using make_index_sequence = make_integer_sequence<size_t, kCount>;

}  // namespace std
