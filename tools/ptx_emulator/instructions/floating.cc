// Floating-point arithmetic. The approximate instructions are a little better than the GPU's.
#include <cfloat>

#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

// What the modifiers do to a result.
struct Finish {
  float least, lowest, highest, for_nan;

  float operator()(float value) const {
    const float flushed = flush(value, least);
    const float raised = flushed < lowest ? lowest : flushed;
    return value != value ? for_nan : raised > highest ? highest : raised;
  }
};

Finish take_finish(Statement& statement, float least_normal) {
  const bool saturates = statement.take("sat");
  return {statement.take("ftz") ? least_normal : 0,
          saturates || statement.take("relu") ? 0 : -INFINITY, saturates ? 1 : INFINITY,
          saturates ? 0 : bit_cast<float>(0x7fffffff)};
}

// A single half is the low one of a pair. Going through float32 rounds twice, which only an fma
// that comes very close to a tie can notice.
template <class Half, int kSources, class Function>
Execute in_halves(Statement& statement, Function function) {
  const Finish finish = take_finish(statement, Half::kLeastNormal);
  return lanewise_in<uint32_t, kSources>(statement.operands, [=](auto... pairs) {
    const auto half = [&](int shift) {
      return Half::round(finish(function(flush(Half::widen(pairs >> shift), finish.least)...)));
    };
    return half(0) | half(16) << 16;
  });
}

template <int kSources, class Function>
Execute in_any_type(Statement& statement, Function function) {
  const Type type = statement.take_type();
  if (type.kind == Type::kBfloat) return in_halves<Bfloat16, kSources>(statement, function);
  if (type.bits == 16) return in_halves<Float16, kSources>(statement, function);
  if (type.bits == 64) return lanewise_in<double, kSources>(statement.operands, function);
  const Finish finish = take_finish(statement, FLT_MIN);
  return lanewise_in<float, kSources>(statement.operands, [=](auto... values) {
    return finish(function(flush(values, finish.least)...));
  });
}

template <int kSources, class Function>
Decoder arithmetic(Function function) {
  return [=](Statement& statement) {
    statement.ignore({"approx", "full"});
    const int rounding = statement.take_one_of({"rn", "rz", "rm", "rp"});
    return with_rounding(rounding, in_any_type<kSources>(statement, function));
  };
}

template <bool kIsMaximum>
Execute extremum(Statement& statement) {
  const bool keeps_nan = statement.take("NaN");
  return in_any_type<2>(statement, [=](auto a, auto b) {
    // Of two zeros, the negative one is the lesser.
    const bool a_is_less = (a < b) | ((a == b) & (std::copysign(decltype(a){1}, a) < 0));
    const auto chosen = a_is_less == kIsMaximum ? b : a;
    const auto unless_b_is_nan = b != b ? (keeps_nan ? b : a) : chosen;
    return a != a ? (keeps_nan ? a : b) : unless_b_is_nan;
  });
}

// The library's would not vectorise, and a softmax consists of little else.
float power_of_two(float exponent) {
  const float above = exponent > -160 ? exponent : -160, limited = above < 130 ? above : 130;
  const float whole = std::nearbyint(limited), x = (limited - whole) * 0.69314718f;
  float series = 1.f / 5040;
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * x + term;
  }
  // In two steps, since the result may lie outside the normal numbers.
  const auto scale = [](int power) { return bit_cast<float>((power + 127) << 23); };
  const int power = whole;
  return exponent != exponent ? exponent : series * scale(power >> 1) * scale(power - (power >> 1));
}

Execute test_class(Statement& statement) {
  const int test = statement.require_one_of(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const auto passes = [=](auto a) {
    const bool is_subnormal = std::fpclassify(a) == FP_SUBNORMAL;
    return std::array{std::isfinite(a),
                      std::isinf(a),
                      !std::isnan(a),
                      std::isnan(a),
                      std::isfinite(a) && !is_subnormal,
                      is_subnormal}[test];
  };
  return statement.take_type().bits == 64 ? lanewise<uint32_t, double>(statement.operands, passes)
                                          : lanewise<uint32_t, float>(statement.operands, passes);
}

}  // namespace

void add_floating_instructions(InstructionTable& table) {
  auto& add = table.floating;
  add["add"] = arithmetic<2>([](auto a, auto b) { return a + b; });
  add["sub"] = arithmetic<2>([](auto a, auto b) { return a - b; });
  add["mul"] = arithmetic<2>([](auto a, auto b) { return a * b; });
  add["div"] = arithmetic<2>([](auto a, auto b) { return a / b; });
  add["fma"] = add["mad"] = arithmetic<3>([](auto a, auto b, auto c) { return std::fma(a, b, c); });
  add["min"] = extremum<false>;
  add["max"] = extremum<true>;
  add["neg"] = arithmetic<1>([](auto a) { return -a; });
  add["abs"] = arithmetic<1>([](auto a) { return std::fabs(a); });
  add["copysign"] = arithmetic<2>([](auto sign, auto a) { return std::copysign(a, sign); });
  add["rcp"] = arithmetic<1>([](auto a) { return 1 / a; });
  add["sqrt"] = arithmetic<1>([](auto a) { return std::sqrt(a); });
  add["rsqrt"] = arithmetic<1>([](auto a) { return 1 / std::sqrt(a); });
  add["ex2"] = arithmetic<1>([](auto a) { return power_of_two(a); });
  add["lg2"] = arithmetic<1>([](auto a) { return std::log2(a); });
  add["tanh"] = arithmetic<1>([](auto a) { return std::tanh(a); });
  add["sin"] = arithmetic<1>([](auto a) { return std::sin(a); });
  add["cos"] = arithmetic<1>([](auto a) { return std::cos(a); });
  add["testp"] = test_class;
}

}  // namespace fmha::emulator
