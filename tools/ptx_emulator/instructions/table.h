// Finds the meaning of a statement. Each file in this folder adds a family of instructions.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "ptx_emulator/kernel.h"

namespace fmha::emulator {

// Runs once for each statement. It takes the modifiers, and returns what to do with the operands.
using Decoder = std::function<Execute(Statement&)>;

// The keys are the first words of opcodes, such as "cp.async.bulk". The longest match wins.
struct InstructionTable {
  std::map<std::string, Decoder> general;
  // Preferred for statements that name a floating type.
  std::map<std::string, Decoder> floating;
};

void add_bit_instructions(InstructionTable& table);
void add_bulk_copy_instructions(InstructionTable& table);
void add_collective_instructions(InstructionTable& table);
void add_comparison_instructions(InstructionTable& table);
void add_control_instructions(InstructionTable& table);
void add_conversion_instructions(InstructionTable& table);
void add_floating_instructions(InstructionTable& table);
void add_integer_instructions(InstructionTable& table);
void add_memory_instructions(InstructionTable& table);
void add_mma_instructions(InstructionTable& table);
void add_small_copy_instructions(InstructionTable& table);
void add_synchronization_instructions(InstructionTable& table);
void add_wgmma_instructions(InstructionTable& table);

Execute decode(Statement& statement);

}  // namespace fmha::emulator
