// The emulator's form of a CUtensorMap, and the boxes that it describes.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ptx_emulator/memory.h"
#include "ptx_emulator/statement.h"

namespace fmha::emulator {

// Permutes the 16-byte chunks within each `span` bytes by the number of their 128-byte line. A span
// of 16 changes nothing.
inline uint64_t swizzle(uint64_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - 16));
}

struct TensorMap {
  static constexpr int kMaxAxes = 5;
  static constexpr uint32_t kMark = 0x70616d74;
  using Coordinates = std::array<int32_t, kMaxAxes>;

  // Up to 16 bytes of a box that lie within the tensor.
  struct Chunk {
    uint8_t* global;
    uint32_t shared_offset, bytes;
  };

  uint32_t mark;
  uint8_t rank, swizzle_span;
  Type element;
  uint64_t address;
  uint64_t strides[kMaxAxes];  // In bytes.
  uint32_t last_indices[kMaxAxes];
  uint16_t box[kMaxAxes];

  size_t box_bytes() const;
  // The rest of the box loads as zeros, and is not stored.
  std::vector<Chunk> chunks(const Coordinates& origin, uint64_t shared_address,
                            const GlobalMemory& memory, Access access) const;
};

}  // namespace fmha::emulator
