// Block lists: for each tile of a block-sparse call, the blocks that it must visit.
//
// A small kernel makes them from the mask's table and the row table, for the tile sizes at hand. A
// tile then goes through scattered blocks as through consecutive ones.
#pragma once

#include "core/mask/mask_bits.h"

namespace fmha {

struct alignas(8) ListedBlock {
  // For `bits_row`: it hides nothing; or the row table hides some of it too.
  static constexpr int kInterior = -1, kUnderRowMasks = -2;

  int block;
  int bits_row;  // Of `MaskBits::words`, through all masks: where its 128 rows of bits start.
};

// Before each list.
struct alignas(8) ListHeader {
  int count;
  int interior;  // So many come first, in the forward pass alone.
};

struct BlockLists {
  ListedBlock* entries = nullptr;
  PairShape shape;  // Its rows are tiles, and its columns a header and the room for entries.
  AxisMap sharers;  // Numbers the key heads, counted through the batch, that use the same lists.

  FMHA_HOST_DEVICE ListedBlock* of(int key_head, int head_in_group, int tile) const {
    return entries + shape.first_of(key_head) + shape.row_offset(head_in_group, tile) + 1;
  }

  static FMHA_HOST_DEVICE ListHeader& header_of(const ListedBlock* list) {
    return *reinterpret_cast<ListHeader*>(const_cast<ListedBlock*>(list) - 1);
  }
};

}  // namespace fmha
