// Integer arithmetic.
#include <algorithm>

#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

template <class T>
using Wide = std::conditional_t<
    sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>,
                       std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>>>;

template <int kSources, class Function>
Decoder arithmetic(Function function) {
  return [=](Statement& statement) {
    return with_integer(statement.take_type(), [&](auto zero) {
      return lanewise_in<decltype(zero), kSources>(statement.operands, function);
    });
  };
}

// mad.lo.cc and madc.hi, the two halves of a 64-bit sum.
template <bool kIsHigh>
Execute multiply_with_carry(Statement& statement) {
  statement.require_one_of({kIsHigh ? "hi" : "lo"});
  statement.require_one_of({"s32"});
  return [target = statement[0], a = statement[1], b = statement[2], c = statement[3]](
             Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const int64_t product = int64_t{int32_t(warp.get(a, lane))} * int32_t(warp.get(b, lane));
      const uint64_t sum = uint32_t(kIsHigh ? product >> 32 : product) + warp.get(c, lane) +
                           (kIsHigh && warp.carry[lane]);
      if (!kIsHigh) warp.carry[lane] = sum >> 32;
      warp.set(target, lane, sum);
    });
  };
}

// mul and mad.
template <bool kAdds>
Execute multiply(Statement& statement) {
  if (kAdds && statement.take("cc")) return multiply_with_carry<false>(statement);
  enum { kLow, kHigh, kWide };
  const int part = statement.require_one_of({"lo", "hi", "wide"});
  return with_integer(statement.take_type(), [&](auto zero) {
    using T = decltype(zero);
    const auto make = [&](auto result_zero, auto product) {
      using Result = decltype(result_zero);
      if constexpr (kAdds) {
        return lanewise<Result, T, T, Result>(
            statement.operands, [=](T a, T b, Result c) { return product(a, b) + c; });
      } else {
        return lanewise<Result, T, T>(statement.operands, product);
      }
    };
    if (part == kLow) return make(zero, [](T a, T b) { return a * b; });
    if (part == kHigh) return make(zero, [](T a, T b) { return Wide<T>(a) * b >> 8 * sizeof(T); });
    if constexpr (sizeof(T) == 8) {
      fail("unknown instruction: no type is twice as wide");
      return Execute();
    } else {
      return make(Wide<T>{}, [](T a, T b) { return Wide<T>(a) * b; });
    }
  });
}

// The host would trap on these, where the GPU gives some value.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return -1;
  return std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

}  // namespace

void add_integer_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["add"] = arithmetic<2>([](auto a, auto b) { return a + b; });
  add["sub"] = arithmetic<2>([](auto a, auto b) { return a - b; });
  add["mul"] = multiply<false>;
  add["mad"] = multiply<true>;
  add["madc"] = multiply_with_carry<true>;
  add["div"] = arithmetic<2>([](auto a, auto b) { return quotient(a, b); });
  add["rem"] = arithmetic<2>([](auto a, auto b) { return a - quotient(a, b) * b; });
  add["min"] = arithmetic<2>([](auto a, auto b) { return std::min(a, b); });
  add["max"] = arithmetic<2>([](auto a, auto b) { return std::max(a, b); });
  add["max.u16x2"] = [](Statement& statement) {
    return lanewise_in<uint32_t, 2>(statement.operands, [](uint32_t a, uint32_t b) {
      return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xffff, b & 0xffff);
    });
  };
  add["neg"] = arithmetic<1>([](auto a) { return -a; });
  add["abs"] = arithmetic<1>([](auto a) { return a > 0 ? a : -a; });
  add["sad"] = arithmetic<3>([](auto a, auto b, auto c) { return c + (a < b ? b - a : a - b); });
}

}  // namespace fmha::emulator
