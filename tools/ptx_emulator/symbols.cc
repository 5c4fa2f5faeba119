// The symbol table, and the layout of variables and constants.
#include "ptx_emulator/symbols.h"

#include <algorithm>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {
namespace {

// Returns the start of `bytes` more bytes.
size_t append(size_t& end, size_t alignment, size_t bytes) {
  const size_t start = (end + alignment - 1) / alignment * alignment;
  end = start + bytes;
  return start;
}

}  // namespace

Symbols::Symbols(Kernel& kernel) : kernel_(kernel), scopes_{{-1}} {
  for (const std::string_view name : kSpecialRegisters) {
    scopes_[0].operands[name].slot = kernel_.initial_slots.size();
    kernel_.initial_slots.emplace_back();
  }
  scopes_[0].operands["WARP_SZ"] = constant(kLanes, kLanes);
  dynamic_shared_ = new_constant();
}

void Symbols::open_scope() {
  scopes_.push_back({scope_});
  scope_ = scopes_.size() - 1;
}

void Symbols::close_scope() { scope_ = scopes_[scope_].parent; }

void Symbols::declare_register(std::string_view name, Type type, bool is_family) {
  if (is_family) {
    scopes_[scope_].families[name] = type;
  } else {
    scopes_[scope_].operands[name] = new_register(type);
  }
}

void Symbols::declare_variable(std::string_view name, Variable variable) {
  if (variable.space == Space::kParameter) {
    scopes_[scope_].operands[name] = place(variable);
  } else {
    // Those of the module's other kernels must take no room.
    scopes_[scope_].variables[name] = std::move(variable);
  }
}

void Symbols::declare_label(std::string_view name, Operand targets) {
  scopes_[scope_].labels[name] = std::move(targets);
}

Operand Symbols::new_register(Type type) {
  Operand operand{Operand::kRegister, type.bits == 64, type.kind == Type::kPredicate};
  operand.value = registers_++;
  return operand;
}

Operand Symbols::new_constant() {
  Operand operand;
  operand.slot = kernel_.initial_slots.size();
  kernel_.initial_slots.resize(operand.slot + 3);
  return operand;
}

void Symbols::fill(Operand& constant, uint64_t wide, uint32_t narrow) {
  constant.value = wide;
  Slot* const slots = &kernel_.initial_slots[constant.slot];
  std::fill_n(slots->words, kLanes, narrow);
  std::fill_n(reinterpret_cast<uint64_t*>(slots + 1), kLanes, wide);
}

Operand Symbols::constant(uint64_t wide, uint32_t narrow) {
  const auto [entry, is_new] = constants_.try_emplace({wide, narrow});
  if (is_new) fill(entry->second = new_constant(), wide, narrow);
  return entry->second;
}

Operand Symbols::place(const Variable& variable) {
  if (variable.space == Space::kShared && variable.bytes == 0) {
    dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    return dynamic_shared_;
  }
  uint64_t address;
  if (variable.space == Space::kShared) {
    address = append(shared_end_, variable.alignment, variable.bytes);
  } else if (variable.space == Space::kLocal) {
    address = append(kernel_.local_bytes, variable.alignment, variable.bytes);
  } else if (variable.space == Space::kParameter) {
    address = append(kernel_.parameter_bytes, variable.alignment, variable.bytes);
    kernel_.parameters.push_back({address, variable.bytes});
  } else {
    std::vector<uint8_t>& memory = kernel_.constant_memory;
    size_t end = memory.size();
    address = append(end, variable.alignment, variable.bytes);
    memory.resize(end);
    std::copy(variable.contents.begin(), variable.contents.end(), memory.begin() + address);
    if (variable.space == Space::kGlobal) address += window_of(Space::kConstant);
  }
  return constant(address, address);
}

Operand Symbols::look_up(std::string_view name) {
  if (name == "_") return new_register({Type::kBits, 64});
  const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (int index = scope_; index >= 0; index = scopes_[index].parent) {
    Scope& scope = scopes_[index];
    if (const auto found = scope.operands.find(name); found != scope.operands.end()) {
      return found->second;
    }
    if (const auto found = scope.families.find(family); found != scope.families.end()) {
      return scope.operands[name] = new_register(found->second);
    }
    if (const auto found = scope.variables.find(name); found != scope.variables.end()) {
      return scope.operands[name] = place(found->second);
    }
  }
  Operand label{Operand::kLabel};
  label.value = label_uses_.size();
  label_uses_.emplace_back(scope_, name);
  return label;
}

void Symbols::resolve(Operand& operand) const {
  if (operand.kind == Operand::kLabel) {
    auto [scope, name] = label_uses_[operand.value];
    while (scope >= 0 && !scopes_[scope].labels.count(name)) scope = scopes_[scope].parent;
    if (scope < 0) fail("unknown name ", name);
    operand = scopes_[scope].labels.at(name);
  }
  for (Operand& element : operand.elements) resolve(element);
}

void Symbols::finish(std::vector<Statement>& statements) {
  kernel_.dynamic_shared_start = append(shared_end_, dynamic_alignment_, 0);
  fill(dynamic_shared_, kernel_.dynamic_shared_start, kernel_.dynamic_shared_start);
  for (Statement& statement : statements) {
    for (Operand& operand : statement.operands) resolve(operand);
  }
}

}  // namespace fmha::emulator
