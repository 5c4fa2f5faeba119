// Comparisons, and choices by their outcome.
#include <cfloat>

#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

// The orders of two values for which a comparison holds.
class Relation {
 public:
  explicit Relation(Statement& statement) {
    constexpr uint32_t kOrders[] = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
    orders_ = kOrders[statement.require_one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls",
                                                "hi", "hs", "equ", "neu", "ltu", "leu", "gtu",
                                                "geu", "num", "nan"})];
  }

  template <class T>
  uint32_t operator()(T a, T b) const {
    return (orders_ & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
  }

 private:
  enum : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

  uint32_t orders_;
};

template <class Half>
Execute compare_halves(const std::vector<Operand>& operands, Relation relation, bool flushes) {
  const float least = flushes ? Half::kLeastNormal : 0;
  return lanewise_in<uint32_t, 2>(operands, [=](uint32_t a, uint32_t b) {
    const auto half = [&](int shift) {
      return relation(flush(Half::widen(a >> shift), least), flush(Half::widen(b >> shift), least));
    };
    return half(0) | half(16) << 1;
  });
}

// Writes the outcome to the target's lowest bit, and that for upper halves to the next.
Execute compare(Statement& statement, Type type, const Operand& target) {
  const Relation relation(statement);
  const bool flushes = statement.take("ftz");
  const std::vector<Operand> operands = {target, statement[1], statement[2]};
  if (!type.is_floating()) {
    return with_integer(type, [&](auto zero) {
      return lanewise<uint32_t, decltype(zero), decltype(zero)>(operands, relation);
    });
  }
  if (type.kind == Type::kBfloat) return compare_halves<Bfloat16>(operands, relation, flushes);
  if (type.bits == 16) return compare_halves<Float16>(operands, relation, flushes);
  if (type.bits == 64) return lanewise<uint32_t, double, double>(operands, relation);
  const float least = flushes ? FLT_MIN : 0;
  return lanewise<uint32_t, float, float>(
      operands, [=](float a, float b) { return relation(flush(a, least), flush(b, least)); });
}

// Compares, combines with the last operand if the statement says how, and calls `deliver` for each
// lane with two outcomes: those of a pair's halves, or else of the comparison and its opposite.
template <class Deliver>
Execute compare_and_combine(Statement& statement, Type type, Deliver deliver) {
  enum { kAnd, kOr, kXor };
  const int logic = statement.take_one_of({"and", "or", "xor"});
  const Operand target = statement[0].as_list()[0], last = statement.operands.back();
  const Execute comparison = compare(statement, type, target);
  return [=](Warp& warp, LaneMask lanes) {
    const LaneMask others = logic < 0 ? 0 : warp.lanes_where(last);
    comparison(warp, lanes);
    for_each_lane(lanes, [&](int lane) {
      const auto combine = [&](bool outcome) {
        const bool other = contains(others, lane);
        return logic == kAnd  ? outcome && other
               : logic == kOr ? outcome || other
                              : outcome != other;
      };
      const uint64_t bits = warp.get(target, lane);
      deliver(warp, lane, combine(bits & 1), combine(type.is_pair ? bits & 2 : ~bits & 1));
    });
  };
}

Execute set_predicate(Statement& statement) {
  const Type type = statement.take_type();
  const std::vector<Operand> targets = statement[0].as_list();
  if (targets.size() == 1 && statement.operands.size() == 3) {
    return compare(statement, type, targets[0]);
  }
  return compare_and_combine(statement, type, [=](Warp& warp, int lane, bool first, bool second) {
    warp.set(targets[0], lane, first);
    if (targets.size() > 1) warp.set(targets[1], lane, second);
  });
}

Execute set_value(Statement& statement) {
  const Type result = statement.take_type(), type = statement.take_type();
  const uint32_t truth = result.kind == Type::kBfloat ? Bfloat16::round(1)
                         : !result.is_floating()      ? low_bits(type.is_pair ? 16 : 32)
                         : result.bits == 16          ? Float16::round(1)
                                                      : bit_cast<uint32_t>(1.f);
  const Operand target = statement[0];
  return compare_and_combine(statement, type, [=](Warp& warp, int lane, bool low, bool high) {
    warp.set(target, lane, (low ? truth : 0) | (type.is_pair && high ? truth << 16 : 0));
  });
}

Execute select(Statement& statement) {
  return with_width(statement.take_type(), [&](auto zero) {
    using T = decltype(zero);
    return lanewise<T, T, T, uint32_t>(statement.operands,
                                       [](T a, T b, uint32_t flag) { return flag & 1 ? a : b; });
  });
}

}  // namespace

void add_comparison_instructions(InstructionTable& table) {
  table.general["setp"] = set_predicate;
  table.general["set"] = set_value;
  table.general["selp"] = select;
}

}  // namespace fmha::emulator
