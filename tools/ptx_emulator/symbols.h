// What the names in a kernel stand for: registers, variables and labels, in nested scopes.
#pragma once

#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx_emulator/kernel.h"
#include "ptx_emulator/memory.h"

namespace fmha::emulator {

struct Variable {
  Space space;
  size_t alignment, bytes;  // Dynamic shared memory has no bytes.
  std::vector<uint8_t> contents;
};

// Lays out the kernel's memory and constants as they are met.
class Symbols {
 public:
  explicit Symbols(Kernel& kernel);

  void open_scope();
  void close_scope();

  // With `is_family`, `name` stands for all that add a number to it.
  void declare_register(std::string_view name, Type type, bool is_family);
  void declare_variable(std::string_view name, Variable variable);
  // `targets` has one statement, or for a table of branch targets the labels' operands.
  void declare_label(std::string_view name, Operand targets);

  Operand constant(uint64_t wide, uint32_t narrow);
  // A name that is not known yet is taken for a label.
  Operand look_up(std::string_view name);

  // Once all is declared, fills in labels and the start of dynamic shared memory.
  void finish(std::vector<Statement>& statements);

 private:
  struct Scope {
    int parent;
    std::unordered_map<std::string_view, Operand> operands, labels;
    std::unordered_map<std::string_view, Type> families;
    std::unordered_map<std::string_view, Variable> variables;
  };

  Operand new_register(Type type);
  Operand new_constant();
  void fill(Operand& constant, uint64_t wide, uint32_t narrow);
  Operand place(const Variable& variable);
  void resolve(Operand& label) const;

  Kernel& kernel_;
  std::vector<Scope> scopes_;
  int scope_ = 0, registers_ = 0;
  std::map<std::pair<uint64_t, uint32_t>, Operand> constants_;
  std::vector<std::pair<int, std::string_view>> label_uses_;
  Operand dynamic_shared_;
  size_t shared_end_ = kSharedStart, dynamic_alignment_ = 16;
};

}  // namespace fmha::emulator
