// What the instructions that access memory have in common.
#pragma once

#include <functional>

#include "ptx_emulator/barriers.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {

// The first that the statement names, or generic if there is none.
Space take_space(Statement& statement);
// Caching, ordering and scope.
void ignore_memory_hints(Statement& statement);

// Combines the bits of an element in memory with an operand's, for atomics and reductions.
using Combine = std::function<uint64_t(uint64_t, uint64_t)>;
Combine take_combination(Statement& statement, Type type);

inline MemoryBarrier& barrier_at(Warp& warp, Space space, const Operand& address, int lane) {
  return MemoryBarrier::at(warp.locate(space, address, lane, 8, 8, Access::kWrite));
}

// `mark` is a value of the lane's `small_copies.pushed()`.
void finish_small_copies(Warp& warp, int lane, int64_t mark);
void finish_bulk_stores_at_exit(Warp& warp, int lane);

}  // namespace fmha::emulator
