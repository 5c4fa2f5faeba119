// Cuts the keys that a tile of query rows sees into blocks.
#pragma once

#include "core/integers.h"

namespace fmha {

// Block b holds the keys [first_key + b * size, first_key + (b + 1) * size). Starting at the first
// visible key, not at a multiple of the size, gives a window the fewest blocks.
struct KeyBlocks {
  int first_key, count;

  // A tile that sees nothing still gets one block, which its mask hides: it has zeros to write,
  // and so takes the same path as any other.
  static FMHA_HOST_DEVICE KeyBlocks covering(Range keys, int size) {
    if (keys.empty()) return {0, 1};
    return {keys.begin, ceil_div(keys.end - keys.begin, size)};
  }

  FMHA_HOST_DEVICE int first_key_of(int block, int size) const { return first_key + block * size; }

  // One KV split. Splits differ by at most one block, and may have none.
  FMHA_HOST_DEVICE KeyBlocks split(int index, int num_splits, int size) const {
    const int each = count / num_splits, longer = count - each * num_splits;
    return {first_key_of(index * each + min(index, longer), size), each + (index < longer)};
  }

  // The blocks that lie wholly inside `keys`.
  FMHA_HOST_DEVICE Range inside(Range keys, int size) const {
    return {ceil_div(max(keys.begin - first_key, 0), size), max(keys.end - first_key, 0) / size};
  }
};

}  // namespace fmha
