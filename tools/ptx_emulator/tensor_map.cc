// Maps a TMA box to its bytes in global and shared memory.
#include "ptx_emulator/tensor_map.h"

#include <algorithm>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {

size_t TensorMap::box_bytes() const {
  size_t bytes = element.bytes();
  for (int axis = 0; axis < rank; ++axis) bytes *= box[axis];
  return bytes;
}

std::vector<TensorMap::Chunk> TensorMap::chunks(const Coordinates& origin, uint64_t shared_address,
                                                const GlobalMemory& memory, Access access) const {
  constexpr int64_t kChunk = 16;
  const int64_t row_bytes = box[0] * element.bytes(), rows = box_bytes() / row_bytes;
  const int64_t start = int64_t{origin[0]} * element.bytes();
  if (start % kChunk != 0)
    fail("misaligned box: its rows start ", start, " bytes into the tensor's");
  if (swizzle_span > kChunk && row_bytes != swizzle_span) {
    fail("unknown layout: the box's rows are shorter than its swizzle");
  }
  const int64_t first = std::max<int64_t>(start, 0);
  const int64_t end = std::min(start + row_bytes, (last_indices[0] + int64_t{1}) * element.bytes());

  std::vector<Chunk> chunks;
  chunks.reserve(box_bytes() / kChunk);
  for (int64_t row = 0; row < rows && first < end; ++row) {
    uint64_t row_address = address;
    bool is_inside = true;
    for (int axis = 1, rest = row; axis < rank; rest /= box[axis++]) {
      const int64_t index = int64_t{origin[axis]} + rest % box[axis];
      is_inside &= 0 <= index && index <= last_indices[axis];
      row_address += index * strides[axis];
    }
    if (!is_inside) continue;
    uint8_t* const global = memory.locate(row_address + first, end - first, access);
    for (int64_t byte = first; byte < end; byte += kChunk) {
      const uint64_t place = swizzle(shared_address + row * row_bytes + byte - start, swizzle_span);
      chunks.push_back({global + (byte - first), uint32_t(place - shared_address),
                        uint32_t(std::min(kChunk, end - byte))});
    }
  }
  return chunks;
}

}  // namespace fmha::emulator
