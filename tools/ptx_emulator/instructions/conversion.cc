// cvt: conversions between number types.
#include <algorithm>
#include <cfloat>

#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

// It holds every 64-bit integer exactly, so a conversion through it rounds only once.
using Exact = long double;

// In the host's current rounding mode.
template <class Half>
uint32_t round_to_half(Exact value) {
  if (!std::isfinite(value) || value == 0) return Half::round(value);
  const int exponent = std::max(std::ilogb(value), std::ilogb(Half::kLeastNormal));
  const Exact unit = std::ldexp(Exact{1}, exponent - Half::kFractionBits);
  const Exact rounded = std::nearbyint(value / unit) * unit;
  const int mode = std::fegetround();
  const bool stays_finite = mode == FE_TOWARDZERO || mode == (value > 0 ? FE_DOWNWARD : FE_UPWARD);
  return Half::round(stays_finite ? std::clamp<Exact>(rounded, -Half::kLargest, Half::kLargest)
                                  : rounded);
}

// Any conversion, one lane at a time.
struct Conversion {
  Type to, from;
  bool to_whole, flushes, saturates, rectifies, stays_finite;

  Exact read(uint64_t bits) const {
    if (from.is_signed()) return int64_t(extend(bits, from.bits, true));
    if (!from.is_floating()) return bits & low_bits(from.bits);
    if (from.kind == Type::kBfloat) return Bfloat16::widen(bits);
    if (from.bits == 16) return Float16::widen(bits);
    if (from.bits == 64) return bit_cast<double>(bits);
    return flush(bit_cast<float>(uint32_t(bits)), flushes ? FLT_MIN : 0);
  }

  uint64_t to_integer(Exact value) const {
    const Exact highest = low_bits(to.bits - to.is_signed());
    value = std::isnan(value) ? 0 : std::clamp(value, to.is_signed() ? -highest - 1 : 0, highest);
    return to.is_signed() ? int64_t(value) : uint64_t(value);
  }

  template <class Half>
  uint32_t to_half(Exact value) const {
    return round_to_half<Half>(
        stays_finite ? std::clamp<Exact>(value, -Half::kLargest, Half::kLargest) : value);
  }

  uint64_t operator()(uint64_t bits) const {
    Exact value = to_whole ? std::nearbyint(read(bits)) : read(bits);
    if (!to.is_floating()) return to_integer(value);
    if (saturates) value = value > 0 ? std::min<Exact>(value, 1) : 0;
    if (rectifies && value < 0) value = 0;
    if (to.kind == Type::kBfloat) return to_half<Bfloat16>(value);
    if (to.bits == 16) return to_half<Float16>(value);
    if (to.bits == 64) return bit_cast<uint64_t>(double(value));
    return bit_cast<uint32_t>(flush(float(value), flushes ? FLT_MIN : 0));
  }
};

Execute convert_slowly(Statement& statement, Type to, Type from, int rounding) {
  const int whole_rounding = statement.take_one_of({"rni", "rzi", "rmi", "rpi"});
  const Conversion convert = {to,
                              from,
                              whole_rounding >= 0,
                              statement.take("ftz"),
                              statement.take("sat"),
                              statement.take("relu"),
                              statement.take("satfinite")};
  const Operand target = statement[0], high = statement[1], low = statement.operands.back();
  return with_rounding(std::max(rounding, whole_rounding), [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const uint64_t upper = to.is_pair ? convert(warp.get(high, lane)) << 16 : 0;
      warp.set(target, lane, upper | convert(warp.get(low, lane, from.bytes())));
    });
  });
}

// Registers may be wider than the types.
Execute convert_integer(Statement& statement, Type to, Type from) {
  const auto convert = [=](uint64_t bits) {
    return extend(extend(bits, from.bits, from.is_signed()), to.bits, to.is_signed());
  };
  const auto to_register = [&](auto zero) {
    using Result = decltype(zero);
    return statement[1].is_wide || from.bits == 64
               ? lanewise<Result, uint64_t>(statement.operands, convert)
               : lanewise<Result, uint32_t>(statement.operands, convert);
  };
  return statement[0].is_wide ? to_register(uint64_t{}) : to_register(uint32_t{});
}

template <class Half>
Execute convert_half(const std::vector<Operand>& operands, Type to) {
  if (to.bits == 32) {
    return lanewise<float, uint32_t>(operands, [](uint32_t half) { return Half::widen(half); });
  }
  if (!to.is_pair)
    return lanewise<uint32_t, float>(operands, [](float a) { return Half::round(a); });
  return lanewise<uint32_t, float, float>(
      operands, [](float high, float low) { return Half::round(high) << 16 | Half::round(low); });
}

Execute convert(Statement& statement) {
  if (statement.take("e4m3x2")) {
    if (statement.take("f16x2")) {
      statement.require_one_of({"rn"});
      return lanewise<uint32_t, uint32_t>(statement.operands, [](uint32_t pair) {
        return Float16::round(E4m3::widen(pair >> 8)) << 16 | Float16::round(E4m3::widen(pair));
      });
    }
    for (const char* word : {"rn", "satfinite", "f32"}) statement.require_one_of({word});
    return lanewise<uint32_t, float, float>(statement.operands, [](float high, float low) {
      return E4m3::round(high) << 8 | E4m3::round(low);
    });
  }
  if (statement.take("tf32")) {
    for (const char* word : {"rna", "f32"}) statement.require_one_of({word});
    return lanewise<uint32_t, uint32_t>(statement.operands, [](uint32_t bits) {
      return std::isnan(bit_cast<float>(bits)) ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000;
    });
  }
  const Type to = statement.take_type(), from = statement.take_type();
  const int rounding = statement.take_one_of({"rn", "rz", "rm", "rp"});
  // The plain forms that mainloops are made of get vectorised code.
  if (rounding <= 0 && statement.words.empty()) {
    if (!to.is_floating() && !from.is_floating()) return convert_integer(statement, to, from);
    if (to.is_floating() && from.is_floating() && to.bits + from.bits == 32 + 16) {
      return to.kind == Type::kBfloat || from.kind == Type::kBfloat
                 ? convert_half<Bfloat16>(statement.operands, to)
                 : convert_half<Float16>(statement.operands, to);
    }
    if (to.bits == 32 && from.bits == 32 && !from.is_floating() && !statement[1].is_wide) {
      const auto same = [](auto value) { return value; };
      return from.is_signed() ? lanewise<float, int32_t>(statement.operands, same)
                              : lanewise<float, uint32_t>(statement.operands, same);
    }
  }
  return convert_slowly(statement, to, from, rounding);
}

}  // namespace

void add_conversion_instructions(InstructionTable& table) { table.general["cvt"] = convert; }

}  // namespace fmha::emulator
