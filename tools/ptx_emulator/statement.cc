// PTX's type names, and the modifiers of a statement.
#include "ptx_emulator/statement.h"

#include <algorithm>
#include <unordered_map>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {

std::optional<Type> Type::named(std::string_view name) {
  static const std::unordered_map<std::string_view, Type> kTypes = {
      {"b8", {kBits, 8}},       {"b16", {kBits, 16}},          {"b32", {kBits, 32}},
      {"b64", {kBits, 64}},     {"u8", {kUnsigned, 8}},        {"u16", {kUnsigned, 16}},
      {"u32", {kUnsigned, 32}}, {"u64", {kUnsigned, 64}},      {"s8", {kSigned, 8}},
      {"s16", {kSigned, 16}},   {"s32", {kSigned, 32}},        {"s64", {kSigned, 64}},
      {"f16", {kFloat, 16}},    {"f32", {kFloat, 32}},         {"f64", {kFloat, 64}},
      {"bf16", {kBfloat, 16}},  {"f16x2", {kFloat, 16, true}}, {"bf16x2", {kBfloat, 16, true}},
      {"pred", {kPredicate, 1}}};
  const auto found = kTypes.find(name);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

bool Statement::take(std::string_view word) {
  const auto found = std::find(words.begin(), words.end(), word);
  if (found == words.end()) return false;
  words.erase(found);
  return true;
}

int Statement::take_one_of(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return -1;
}

int Statement::require_one_of(std::initializer_list<std::string_view> choices) {
  const int choice = take_one_of(choices);
  if (choice < 0) fail("unknown instruction: expected a modifier such as .", *choices.begin());
  return choice;
}

void Statement::ignore(std::initializer_list<std::string_view> hints) {
  for (const std::string_view hint : hints) take(hint);
}

Type Statement::take_type() {
  for (const std::string_view word : words) {
    if (const auto type = Type::named(word)) {
      take(word);
      return *type;
    }
  }
  fail("unknown instruction: expected a type");
}

bool Statement::has_floating_type() const {
  return std::any_of(words.begin(), words.end(), [](std::string_view word) {
    const auto type = Type::named(word);
    return type && type->is_floating();
  });
}

const Operand& Statement::operator[](size_t index) const {
  if (index >= operands.size()) fail("too few operands");
  return operands[index];
}

int64_t Statement::constant(size_t index) const {
  if ((*this)[index].kind != Operand::kConstant) fail("operand ", index, " must be a constant");
  return operands[index].value;
}

}  // namespace fmha::emulator
