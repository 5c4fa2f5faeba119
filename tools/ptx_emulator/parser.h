// Reads one entry of a PTX module.
#pragma once

#include <string_view>
#include <vector>

#include "ptx_emulator/kernel.h"

namespace fmha::emulator {

// Fills in the kernel's memory layout and constants. Registers have numbers, but no slots yet.
std::vector<Statement> parse_entry(std::string_view ptx, std::string_view name, Kernel& kernel);

}  // namespace fmha::emulator
