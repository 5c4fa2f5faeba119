// Moves, logic, shifts and bit fields.
#include <algorithm>

#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

template <class T>
constexpr uint32_t kBitsOf = 8 * sizeof(T);

// Only a predicate's lowest bit counts, so these serve for predicates too.
template <int kSources, class Function>
Decoder bitwise(Function function) {
  return [=](Statement& statement) {
    return with_width(statement.take_type(), [&](auto zero) {
      return lanewise_in<decltype(zero), kSources>(statement.operands, function);
    });
  };
}

// A value of the statement's type, followed by `Counts`.
template <class... Counts, class Function>
Decoder with_counts(Function function) {
  return [=](Statement& statement) {
    return with_integer(statement.take_type(), [&](auto zero) {
      return lanewise<decltype(zero), decltype(zero), Counts...>(statement.operands, function);
    });
  };
}

template <class Function>
Decoder counting(Function function) {
  return [=](Statement& statement) {
    return with_integer(statement.take_type(), [&](auto zero) {
      return lanewise<uint32_t, decltype(zero)>(statement.operands, function);
    });
  };
}

// mov also packs a list into one register, or unpacks it.
Execute move(Statement& statement) {
  const Type type = statement.take_type();
  const Operand target = statement[0], source = statement[1];
  if (target.kind != Operand::kList && source.kind != Operand::kList) {
    return with_width(type, [&](auto zero) {
      return lanewise_in<decltype(zero), 1>(statement.operands, [](auto a) { return a; });
    });
  }
  const int count = std::max(target.elements.size(), source.elements.size());
  const int bits = 8 * type.bytes() / count;
  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      uint64_t whole = source.kind == Operand::kList ? 0 : warp.get(source, lane, type.bytes());
      for (size_t index = 0; index < source.elements.size(); ++index) {
        whole |= (warp.get(source.elements[index], lane) & low_bits(bits)) << index * bits;
      }
      for (size_t index = 0; index < target.elements.size(); ++index) {
        warp.set(target.elements[index], lane, whole >> index * bits & low_bits(bits));
      }
      if (target.kind != Operand::kList) warp.set(target, lane, whole);
    });
  };
}

Execute funnel_shift(Statement& statement) {
  const bool goes_left = statement.require_one_of({"r", "l"});
  const bool clamps = statement.require_one_of({"wrap", "clamp"});
  statement.take("b32");
  return lanewise_in<uint32_t, 3>(
      statement.operands, [=](uint32_t low, uint32_t high, uint32_t amount) {
        const uint32_t shift = clamps ? std::min(amount, 32u) : amount % 32;
        return (uint64_t{high} << 32 | low) >> (goes_left ? 32 - shift : shift);
      });
}

Execute look_up_logic(Statement& statement) {
  statement.take("b32");
  const int64_t truth_table = statement.constant(4);
  statement.operands.pop_back();
  return lanewise_in<uint32_t, 3>(statement.operands, [=](uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result = 0;
    for (int row = 0; row < 8; ++row) {
      const uint32_t matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      result |= truth_table >> row & 1 ? matches : 0;
    }
    return result;
  });
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place) {
    const uint32_t selector = selectors >> 4 * place;
    const uint32_t byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
  }
  return result;
}

template <class T>
T extract_field(T value, uint32_t start, uint32_t length) {
  start &= 0xff, length &= 0xff;
  if (length == 0) return 0;
  if (start >= kBitsOf<T>) return value < 0 ? -1 : 0;
  return extend(value >> start, std::min(length, kBitsOf<T> - start), std::is_signed_v<T>);
}

Execute insert_field(Statement& statement) {
  return with_width(statement.take_type(), [&](auto zero) {
    using T = decltype(zero);
    return lanewise<T, T, T, uint32_t, uint32_t>(
        statement.operands, [](T field, T base, uint32_t start, uint32_t length) -> T {
          if ((start &= 0xff) >= kBitsOf<T>) return base;
          const T mask = low_bits(length & 0xff) << start;
          return (base & ~mask) | (field << start & mask);
        });
  });
}

Execute make_mask(Statement& statement) {
  const bool clamps = statement.require_one_of({"wrap", "clamp"});
  statement.take("b32");
  return lanewise_in<uint32_t, 2>(statement.operands, [=](uint32_t start, uint32_t length) {
    const auto limit = [&](uint32_t count) { return clamps ? std::min(count, 32u) : count % 32; };
    return low_bits(limit(length)) << limit(start);
  });
}

template <class T>
uint32_t significant_bits(T value) {
  const uint64_t bits = value < 0 ? ~value : value;
  return bits == 0 ? 0 : 64 - __builtin_clzll(bits);
}

Execute find_highest_bit(Statement& statement) {
  const bool gives_shift = statement.take("shiftamt");
  return counting([=](auto a) {
    const uint32_t bits = significant_bits(a);
    return gives_shift && bits > 0 ? kBitsOf<decltype(a)> - bits : bits - 1;
  })(statement);
}

template <class T>
T reverse_bits(T value) {
  T result = 0;
  for (uint32_t bit = 0; bit < kBitsOf<T>; ++bit) result = result << 1 | (value >> bit & 1);
  return result;
}

}  // namespace

void add_bit_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["mov"] = move;
  add["and"] = bitwise<2>([](auto a, auto b) { return a & b; });
  add["or"] = bitwise<2>([](auto a, auto b) { return a | b; });
  add["xor"] = bitwise<2>([](auto a, auto b) { return a ^ b; });
  add["not"] = bitwise<1>([](auto a) { return ~a; });
  add["cnot"] = with_counts<>([](auto a) { return a == 0; });
  add["lop3"] = look_up_logic;
  add["shl"] = with_counts<uint32_t>(
      [](auto a, uint32_t shift) { return shift < kBitsOf<decltype(a)> ? a << shift : 0; });
  add["shr"] = with_counts<uint32_t>([](auto a, uint32_t shift) {
    return shift < kBitsOf<decltype(a)> ? a >> shift : a < 0 ? -1 : 0;
  });
  add["shf"] = funnel_shift;
  add["prmt"] = bitwise<3>([](auto a, auto b, auto c) { return permute_bytes(a, b, c); });
  add["bfe"] = with_counts<uint32_t, uint32_t>(
      [](auto a, uint32_t start, uint32_t length) { return extract_field(a, start, length); });
  add["bfi"] = insert_field;
  add["bmsk"] = make_mask;
  add["bfind"] = find_highest_bit;
  add["clz"] = counting([](auto a) { return kBitsOf<decltype(a)> - significant_bits(a); });
  add["popc"] = counting([](auto a) { return __builtin_popcountll(a); });
  add["brev"] = bitwise<1>([](auto a) { return reverse_bits(a); });
}

}  // namespace fmha::emulator
