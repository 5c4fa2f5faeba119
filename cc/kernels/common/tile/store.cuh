// Writes rows of a fragment straight from registers to global memory.
//
// Unlike a TMA store this needs no shared memory, and every row may go anywhere or nowhere.
// `target` is the row's first element, and `columns`, a multiple of eight, how many to write.
#pragma once

#include "core/data_type.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

template <int kColumns>
FMHA_DEVICE void store_row(float* target, int columns, Fragment<kColumns>& source, int row) {
#pragma unroll
  for (int pair = 0; pair < kColumns / 8; ++pair) {
    if (pair * 8 < columns) {
      reinterpret_cast<float2*>(target)[pair * 4 + quad_lane()] = {source.at(row, 2 * pair),
                                                                   source.at(row, 2 * pair + 1)};
    }
  }
}

// Writes a lane's pairs of the 32 columns from `32 * group`. The quad trades words so that each
// lane has 16 consecutive bytes. All lanes must call this.
FMHA_DEVICE void store_group(void* target, int columns, int group, uint32_t (&words)[4]) {
  quad_transpose(words);
  if (group * 32 < columns - quad_lane() * 8) {
    (static_cast<uint4*>(target) + quad_lane())[group * 4] = {words[0], words[1], words[2],
                                                              words[3]};
  }
}

// All lanes must call this.
template <class Element, int kColumns>
FMHA_DEVICE void store_row(Element* target, int columns, Fragment<kColumns>& source, int row) {
  static_assert(kColumns % 32 == 0);
#pragma unroll
  for (int group = 0; group < kColumns / 32; ++group) {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int slot = group * 8 + word * 2;
      words[word] = pack<Element>(source.at(row, slot), source.at(row, slot + 1));
    }
    store_group(target, columns, group, words);
  }
}

// In e4m3. All lanes must call this.
template <int kColumns>
FMHA_DEVICE void store_row(uint8_t* target, int columns, Fragment<kColumns>& source, int row) {
  static_assert(kColumns % 32 == 0);
#pragma unroll
  for (int first = 0; first < kColumns; first += 32) {
    uint32_t pairs[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int slot = first / 4 + pair * 2;
      pairs[pair] = pack_e4m3(source.at(row, slot), source.at(row, slot + 1));
    }
    quad_transpose(pairs);
    if (const int column = first + quad_lane() * 8; column < columns) {
      *reinterpret_cast<uint2*>(target + column) = {pairs[0] | pairs[1] << 16,
                                                    pairs[2] | pairs[3] << 16};
    }
  }
}

// In float32 or as `Element`, whichever `type` says, from the array's element `first`.
template <class Element, int kColumns>
FMHA_DEVICE void store_row(DataType type, void* array, int64_t first, int columns,
                           Fragment<kColumns>& source, int row) {
  if (type == DataType::kFloat32) {
    store_row(static_cast<float*>(array) + first, columns, source, row);
  } else {
    store_row(static_cast<Element*>(array) + first, columns, source, row);
  }
}

}  // namespace fmha
