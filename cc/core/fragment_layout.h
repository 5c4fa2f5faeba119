// The MMA fragment layout: how a tile's row is spread over a quad of four neighbouring lanes.
//
// Of every eight columns, lane q of the quad holds the two from 2q. A lane's columns, counted in
// rising order, are its slots.
#pragma once

#include <cstdint>

#include "core/integers.h"

namespace fmha {

FMHA_HOST_DEVICE constexpr int column_of_slot(int slot, int quad_lane) {
  return slot / 2 * 8 + quad_lane * 2 + slot % 2;
}

// How many of a lane's slots lie left of `column`; at most 0 if the column is negative.
FMHA_HOST_DEVICE int slots_before(int column, int quad_lane) {
  const int distance = column - quad_lane * 2;
  return (distance >> 3) * 2 + min(distance & 7, 2);
}

// The lowest `count` bits, for any count.
FMHA_HOST_DEVICE uint32_t low_bits(int count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0u, 0u, max(count, 0));
#else
  return static_cast<uint32_t>((uint64_t{1} << clamp(count, 0, 32)) - 1);
#endif
}

// Bit i is set if i lies in `range`.
FMHA_HOST_DEVICE uint32_t range_bits(Range range) {
  return low_bits(range.end) & ~low_bits(range.begin);
}

// Bit i is set if the lane's slot `first_slot + i` lies in `columns`.
FMHA_HOST_DEVICE uint32_t slot_bits(Range columns, int quad_lane, int first_slot) {
  const Range slots = {slots_before(columns.begin, quad_lane),
                       slots_before(columns.end, quad_lane)};
  return range_bits(slots.from(first_slot));
}

}  // namespace fmha
