// State spaces, memory hints and the operations of atomics.
#include "ptx_emulator/instructions/access.h"

#include <algorithm>
#include <cfloat>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/numbers.h"

namespace fmha::emulator {
namespace {

enum Operation { kAdd, kMinimum, kMaximum, kAnd, kOr, kXor, kExchange, kIncrement, kDecrement };

template <class T>
T combine_floats(int operation, T a, T b) {
  return operation == kAdd ? a + b : operation == kMinimum ? std::fmin(a, b) : std::fmax(a, b);
}

template <class Half>
Combine combine_halves(int operation) {
  return [=](uint64_t a, uint64_t b) {
    const auto half = [&](int shift) {
      return Half::round(
          combine_floats(operation, Half::widen(a >> shift), Half::widen(b >> shift)));
    };
    return half(0) | half(16) << 16;
  };
}

uint64_t combine_integers(int operation, Type type, uint64_t a, uint64_t b) {
  a = extend(a, type.bits, type.is_signed()), b = extend(b, type.bits, type.is_signed());
  const bool is_less = type.is_signed() ? int64_t(a) < int64_t(b) : a < b;
  const uint64_t results[] = {a + b,
                              is_less ? a : b,
                              is_less ? b : a,
                              a & b,
                              a | b,
                              a ^ b,
                              b,
                              is_less ? a + 1 : 0,
                              a == 0 || a > b ? b : a - 1};
  return results[operation];
}

}  // namespace

Space take_space(Statement& statement) {
  static const std::unordered_map<std::string_view, Space> kSpaces = {
      {"global", Space::kGlobal},
      {"shared", Space::kShared},
      {"shared::cta", Space::kShared},
      {"shared::cluster", Space::kShared},
      {"local", Space::kLocal},
      {"param", Space::kParameter},
      {"param::entry", Space::kParameter},
      {"const", Space::kConstant}};
  for (const std::string_view word : statement.words) {
    if (const auto found = kSpaces.find(word); found != kSpaces.end()) {
      statement.take(word);
      return found->second;
    }
  }
  return Space::kGeneric;
}

void ignore_memory_hints(Statement& statement) {
  statement.ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak", "volatile", "relaxed",
                    "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"});
  // The policy is the last operand.
  if (statement.take("L2::cache_hint")) statement.operands.pop_back();
  auto& words = statement.words;
  const auto is_cache_hint = [](std::string_view word) {
    return word.substr(0, 4) == "L1::" || word.substr(0, 4) == "L2::";
  };
  words.erase(std::remove_if(words.begin(), words.end(), is_cache_hint), words.end());
}

Combine take_combination(Statement& statement, Type type) {
  statement.take("noftz");
  const int operation =
      statement.require_one_of({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec"});
  if (!type.is_floating()) {
    return [=](uint64_t a, uint64_t b) { return combine_integers(operation, type, a, b); };
  }
  if (operation > kMaximum) fail("unknown instruction: no such operation on floats");
  if (type.kind == Type::kBfloat) return combine_halves<Bfloat16>(operation);
  if (type.bits == 16) return combine_halves<Float16>(operation);
  if (type.bits == 64) {
    return [=](uint64_t a, uint64_t b) {
      return bit_cast<uint64_t>(
          combine_floats(operation, bit_cast<double>(a), bit_cast<double>(b)));
    };
  }
  return [=](uint32_t a, uint32_t b) {
    const auto read = [](uint32_t bits) { return flush(bit_cast<float>(bits), FLT_MIN); };
    return bit_cast<uint32_t>(flush(combine_floats(operation, read(a), read(b)), FLT_MIN));
  };
}

}  // namespace fmha::emulator
