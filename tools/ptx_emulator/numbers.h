// Bit fields and narrow numbers, without branches so that loops over lanes vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace fmha::emulator {

template <class T>
T read_as(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read_as<To>(&value);
}

inline uint64_t low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

// Widens the low `bits` of `value`.
inline uint64_t extend(uint64_t value, int bits, bool is_signed) {
  const uint64_t sign = uint64_t{is_signed} << (bits - 1);
  return ((value & low_bits(bits)) ^ sign) - sign;
}

// Zero, with its sign, for magnitudes below `least`.
template <class T>
T flush(T value, T least) {
  return std::fabs(value) < least ? std::copysign(T{0}, value) : value;
}

// Both formats read the low half of a word, and round to the nearest even.
struct Float16 {
  static constexpr int kFractionBits = 10;
  static constexpr float kLeastNormal = 0x1p-14f, kLargest = 65504.f;

  static float widen(uint32_t half) {
    const uint32_t exponent = half & 0x7c00, shifted = (half & 0x7fff) << 13;
    const uint32_t normal = shifted + (exponent == 0x7c00 ? 224 << 23 : 112 << 23);
    const auto subnormal = bit_cast<uint32_t>(bit_cast<float>(shifted + (113 << 23)) - 0x1p-14f);
    return bit_cast<float>((exponent == 0 ? subnormal : normal) | (half & 0x8000) << 16);
  }

  static uint32_t round(float value) {
    const float magnitude = std::fabs(value);
    const auto bits = bit_cast<uint32_t>(magnitude);
    const uint32_t normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Beside one half, a float's last bit is worth the least subnormal.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = magnitude < kLeastNormal ? subnormal : normal;
    const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
    return value != value ? 0x7fff : sign | (magnitude >= 0x1p16f ? 0x7c00 : finite);
  }
};

struct Bfloat16 {
  static constexpr int kFractionBits = 7;
  static constexpr float kLeastNormal = 0x1p-126f, kLargest = 0x1.fep127f;

  static float widen(uint32_t half) { return bit_cast<float>(half << 16); }

  static uint32_t round(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// It has no infinities, and reads the low byte of a word.
struct E4m3 {
  static float widen(uint32_t byte) {
    const float magnitude = Float16::widen((byte & 0x7f) << 7) * 256;
    return (byte & 0x7f) == 0x7f ? NAN : byte & 0x80 ? -magnitude : magnitude;
  }

  // With saturation.
  static uint32_t round(float value) {
    const float magnitude = std::fabs(value) < 448 ? std::fabs(value) : 448;
    const auto bits = bit_cast<uint32_t>(magnitude);
    const uint32_t normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const uint32_t subnormal =
        bit_cast<uint32_t>(magnitude + 0x1p14f) - bit_cast<uint32_t>(0x1p14f);
    const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
    return value != value ? 0x7f : sign | (magnitude < 0x1p-6f ? subnormal : normal);
  }
};

struct Int8 {
  static float widen(uint32_t byte) { return static_cast<int8_t>(byte); }
};

}  // namespace fmha::emulator
