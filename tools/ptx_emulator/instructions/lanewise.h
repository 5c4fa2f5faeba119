// Makes an instruction from a function of one lane's operands.
#pragma once

#include <cfenv>
#include <tuple>
#include <utility>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {
namespace detail {

template <class T>
int slot_of(const Operand& operand) {
  const bool fits = operand.kind == Operand::kRegister && operand.is_wide == (sizeof(T) == 8);
  if (operand.is_negated || !(fits || operand.kind == Operand::kConstant)) {
    fail("unknown instruction: an operand has an unexpected form");
  }
  return operand.slot_for(sizeof(T));
}

template <class Result, class... Sources, class Function, size_t... kIndex>
Execute lanewise(const std::vector<Operand>& operands, Function function,
                 std::index_sequence<kIndex...>) {
  if (operands.size() != 1 + sizeof...(Sources)) fail("unknown instruction: count of operands");
  const int target = slot_of<Result>(operands[0]);
  const std::array<int, sizeof...(Sources)> slots = {slot_of<Sources>(operands[1 + kIndex])...};
  return [=](Warp& warp, LaneMask lanes) __attribute__((flatten)) {
    const std::tuple sources{warp.values<Stored<Sources>>(slots[kIndex])...};
    PerLane<Stored<Result>> results;
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] = Result(function(Sources(std::get<kIndex>(sources)[lane])...));
    }
    warp.write(target, lanes, results);
  };
}

}  // namespace detail

// The first operand gets `function` of the others. It is called for inactive lanes too, which lets
// the loop vectorise, so it must accept any values.
template <class Result, class... Sources, class Function>
Execute lanewise(const std::vector<Operand>& operands, Function function) {
  return detail::lanewise<Result, Sources...>(operands, function,
                                              std::index_sequence_for<Sources...>{});
}

// The same, with one type for all operands.
template <class T, int kSources, class Function>
Execute lanewise_in(const std::vector<Operand>& operands, Function function) {
  if constexpr (kSources == 1) return lanewise<T, T>(operands, function);
  if constexpr (kSources == 2) return lanewise<T, T, T>(operands, function);
  if constexpr (kSources == 3) return lanewise<T, T, T, T>(operands, function);
}

// These call `make` with a zero of the C++ type that stands for `type`.

template <class Make>
Execute with_width(Type type, Make make) {
  return type.bytes() == 8 ? make(uint64_t{}) : make(uint32_t{});
}

template <class Make>
Execute with_integer(Type type, Make make) {
  if (type.is_floating() || type.bits < 16) fail("unknown instruction: unexpected type");
  if (type.bits == 16) return type.is_signed() ? make(int16_t{}) : make(uint16_t{});
  if (type.bits == 32) return type.is_signed() ? make(int32_t{}) : make(uint32_t{});
  return type.is_signed() ? make(int64_t{}) : make(uint64_t{});
}

// `rounding` is the position of the statement's modifier among rn, rz, rm and rp, or -1.
inline Execute with_rounding(int rounding, Execute execute) {
  if (rounding <= 0) return execute;
  const int mode = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[rounding];
  return [=](Warp& warp, LaneMask lanes) {
    std::fesetround(mode);
    execute(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

}  // namespace fmha::emulator
