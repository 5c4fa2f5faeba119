// One line of PTX, parsed but not yet given a meaning.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fmha::emulator {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kFloat, kBfloat, kPredicate };

  Kind kind;
  int bits;              // Of one element.
  bool is_pair = false;  // As in f16x2.

  static std::optional<Type> named(std::string_view name);

  bool is_signed() const { return kind == kSigned; }
  bool is_floating() const { return kind == kFloat || kind == kBfloat; }
  int bytes() const { return bits / 8 * (is_pair ? 2 : 1); }
};

struct Operand {
  // Constants have slots too, so that instructions need not tell them from registers. A list is
  // {a, b} or a|b, and an address is [base + value] or [map, {coordinates}].
  enum Kind { kRegister, kConstant, kList, kAddress, kLabel };

  Kind kind = kConstant;
  bool is_wide = false, is_predicate = false, is_negated = false;
  int slot = 0;
  // A constant's bits, an address's offset, a label's statement, or a register's number.
  int64_t value = 0;
  std::vector<Operand> elements;

  // A constant's 32-bit form is followed by its 64-bit form.
  int slot_for(int bytes) const { return slot + (kind == kConstant && bytes == 8); }
  // The elements of a list, or else the operand itself.
  std::vector<Operand> as_list() const { return kind == kList ? elements : std::vector{*this}; }
};

// A decoder takes the opcode's words that it understands. Any that are left make the statement
// unknown, so that no modifier is silently ignored.
struct Statement {
  int line = 0;
  std::string_view text;
  bool is_branch_target = false;
  std::optional<Operand> guard;
  std::vector<std::string_view> words;
  std::vector<Operand> operands;

  bool take(std::string_view word);
  // The position in `choices` of the one that was there, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  int require_one_of(std::initializer_list<std::string_view> choices);
  void ignore(std::initializer_list<std::string_view> hints);
  // The first that is left.
  Type take_type();
  bool has_floating_type() const;

  const Operand& operator[](size_t index) const;
  int64_t constant(size_t index) const;
};

}  // namespace fmha::emulator
