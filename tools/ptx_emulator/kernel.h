// A kernel, ready to be interpreted.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ptx_emulator/lanes.h"
#include "ptx_emulator/statement.h"

namespace fmha::emulator {

class Warp;

// Carries out an instruction for the active lanes, of which there is at least one.
using Execute = std::function<void(Warp&, LaneMask)>;

struct Instruction {
  Execute execute;
  std::optional<Operand> guard;
  int line;
  std::string_view text;
};

// They take the first slots of each warp, in this order.
inline constexpr std::string_view kSpecialRegisters[] = {
    "%tid.x",       "%tid.y",       "%tid.z",       "%ntid.x",      "%ntid.y",
    "%ntid.z",      "%ctaid.x",     "%ctaid.y",     "%ctaid.z",     "%nctaid.x",
    "%nctaid.y",    "%nctaid.z",    "%laneid",      "%warpid",      "%lanemask_eq",
    "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size",
    "%smid"};

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  // What a warp starts with: the constants, and NaN in every register.
  std::vector<Slot> initial_slots;
  // The module's .const and .global variables.
  std::vector<uint8_t> constant_memory;

  struct Parameter {
    size_t offset, bytes;
  };
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0, local_bytes = 0;
  size_t dynamic_shared_start = 0;
  int max_threads = 1024;
};

// The entry `name` of a module. The kernel refers to `ptx`, which must outlive it.
Kernel load_kernel(std::string_view ptx, std::string_view name);

}  // namespace fmha::emulator
