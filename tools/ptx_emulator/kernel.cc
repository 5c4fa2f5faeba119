// Loads a kernel: parses its PTX, assigns register slots and decodes each statement.
#include "ptx_emulator/kernel.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/parser.h"
#include "ptx_emulator/slots.h"

namespace fmha::emulator {
namespace {

std::string demangled(const std::string& name) {
  if (name.rfind("_Z", 0) != 0) return name;
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

}  // namespace

Kernel load_kernel(std::string_view ptx, std::string_view name) {
  Kernel kernel;
  kernel.name = demangled(std::string(name));
  std::vector<Statement> statements = parse_entry(ptx, name, kernel);
  assign_slots(statements, kernel.initial_slots);
  for (Statement& statement : statements) {
    try {
      kernel.instructions.push_back(
          {decode(statement), statement.guard, statement.line, statement.text});
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  in ", kernel.name, "\n  at PTX line ", statement.line, ": ",
           statement.text);
    }
  }
  return kernel;
}

}  // namespace fmha::emulator
