// Integer arithmetic for host and device.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace fmha {

template <class T>
FMHA_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FMHA_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FMHA_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

// 0 <= value < end, in one comparison.
FMHA_HOST_DEVICE constexpr bool is_below(int value, int end) {
  return static_cast<uint32_t>(value) < static_cast<uint32_t>(end);
}

// For a dividend that is not negative.
template <class T>
FMHA_HOST_DEVICE constexpr T ceil_div(T dividend, T divisor) {
  return (dividend + divisor - 1) / divisor;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int begin, end;

  FMHA_HOST_DEVICE bool empty() const { return end <= begin; }
  FMHA_HOST_DEVICE bool contains(int value) const { return begin <= value && value < end; }

  // The same range, counted from `origin`.
  FMHA_HOST_DEVICE Range from(int origin) const { return {begin - origin, end - origin}; }

  FMHA_HOST_DEVICE Range within(Range other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
};

struct Divmod {
  int quotient, remainder;
};

// Divides by a value fixed at launch with a multiplication and a shift. The GPU has no divider,
// and its emulation takes about 25 instructions.
class FastDivmod {
 public:
  FastDivmod() = default;

  explicit FastDivmod(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << (31 + shift_)) / value + 1);
  }

  FMHA_HOST_DEVICE int value() const { return value_; }

  // Exact for every dividend from 0 to 2^31 - 1.
  FMHA_HOST_DEVICE Divmod divmod(int dividend) const {
    const uint64_t product = uint64_t{2u * static_cast<uint32_t>(dividend)} * multiplier_;
    const int quotient = static_cast<int>(static_cast<uint32_t>(product >> 32) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = (1u << 31) + 1;
  uint32_t shift_ = 0;
};

}  // namespace fmha
