// Sets of a warp's lanes, and values with one element for each lane.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

namespace fmha::emulator {

inline constexpr int kLanes = 32;

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~0u;

template <class T>
using PerLane = std::array<T, kLanes>;

// The unit of a warp's registers. A 64-bit register takes two.
struct alignas(64) Slot {
  uint32_t words[kLanes];
};

// Predicates and narrow integers take a whole word, whose upper bits mean nothing.
template <class T>
using Stored = std::conditional_t<sizeof(T) < 4, uint32_t, T>;

inline bool contains(LaneMask lanes, int lane) { return lanes >> lane & 1; }
inline int first_lane(LaneMask lanes) { return __builtin_ctz(lanes); }
inline int count_lanes(LaneMask lanes) { return __builtin_popcount(lanes); }

template <class Visit>
void for_each_lane(LaneMask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(first_lane(lanes));
}

}  // namespace fmha::emulator
