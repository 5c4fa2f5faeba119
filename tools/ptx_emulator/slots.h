// Gives registers their places in a warp's slots.
#pragma once

#include <vector>

#include "ptx_emulator/lanes.h"
#include "ptx_emulator/statement.h"

namespace fmha::emulator {

// PTX names thousands of registers, most of which live for a few statements. Those share slots, so
// that warps start quickly and stay in the cache. The new slots are appended, full of garbage.
void assign_slots(std::vector<Statement>& statements, std::vector<Slot>& slots);

}  // namespace fmha::emulator
