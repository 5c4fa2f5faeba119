// A boolean mask as bits, in one of two forms.
//
// The block form has a table of 128 x 128 blocks, and bits for the partial ones alone. The flat
// form has all bits, and a cell for every 32 x 32.
#pragma once

#include "core/mask/pair_arrays.h"

namespace fmha {

// The masks of some query heads that share a tile. They count through the batch.
struct MaskRange {
  int first, count;
};

struct MaskBits {
  static constexpr int kWordBits = 32, kBlockSide = 128, kBlockWords = kBlockSide / kWordBits;
  // A table's entry is a `BlockKind` in the order hidden, full, or else this plus a block's place.
  static constexpr int kFirstPartial = 2;

  const uint32_t* words = nullptr;   // The lowest bit is the first of 32 keys.
  const uint8_t* cells;              // Each is a `BlockKind`, over all heads of the group.
  const int* table = nullptr;        // Only in the block form, which has no cells.
  PairShape word_shape, cell_shape;  // The second is also the table's.
  int block_rows;                    // Of `words`, for each partial block.

  // `key_head` counts through the batch.
  FMHA_HOST_DEVICE MaskRange masks_of(int key_head, int first_in_group, int heads) const {
    const int group = word_shape.group_heads, first = min(first_in_group, group - 1);
    return {word_shape.key_heads.at(key_head) * group + first, min(heads, group - first)};
  }

  // The 32 columns from `first` on. Those before the mask are visible.
  FMHA_HOST_DEVICE uint32_t bits(int mask, int row, int first) const {
    uint64_t both = 0;
    // Mostly one word is enough, and two at once would take registers that callers lack.
#pragma unroll 1
    for (int index = (first + 31) >> 5; index >= first >> 5; --index) {
      asm volatile("" : "+r"(row), "+r"(mask)::"memory");  // So would hoisted addresses.
      both = both << kWordBits | word(mask, row, index);
    }
    return static_cast<uint32_t>(both >> (first & 31));
  }

  FMHA_HOST_DEVICE int entry(int mask, int row_block, int column_block) const {
    const uint32_t row = mask * cell_shape.rows + min<uint32_t>(row_block, cell_shape.rows - 1);
    return table[int64_t{row} * cell_shape.columns +
                 min<uint32_t>(column_block, cell_shape.columns - 1)];
  }

  // A bit for each `BlockKind` that the masks make of one block.
  FMHA_HOST_DEVICE int kinds_in_table(MaskRange masks, int row_block, int column_block) const {
    int kinds = 0;
#pragma unroll 1
    for (int mask = masks.first + masks.count - 1; mask >= masks.first; --mask)
      kinds |= bit_of_entry(entry(mask, row_block, column_block));
    return kinds;
  }

  static FMHA_HOST_DEVICE BlockKind kind_among(int kinds) {
    return kinds == bit_of(BlockKind::kHidden) ? BlockKind::kHidden
           : kinds == bit_of(BlockKind::kFull) ? BlockKind::kFull
                                               : BlockKind::kPartial;
  }

  // In these two, neither range is empty.

  // Decoding sequences share a row of the table, and only its own bits tell what each one sees.
  FMHA_HOST_DEVICE BlockKind kind_in_table(const MaskRange& masks, const Range& rows,
                                           Range columns) const {
    const bool is_shared = rows.end - rows.begin < kFewRows;
    int kinds = 0;
#pragma unroll 1
    for (int row = rows.end - 1; row >= rows.begin; row = (is_shared ? row : row & -128) - 1) {
#pragma unroll 1
      for (int column = columns.begin >> 7; column <= (columns.end - 1) >> 7; ++column) {
#pragma unroll 1
        for (int mask = masks.first + masks.count - 1; mask >= masks.first; --mask) {
          // The caller has `masks` and `rows` in shared memory, and no registers to keep them in.
          asm volatile("" ::: "memory");
          const int found = entry(mask, row >> 7, column);
          kinds |= is_shared && found >= kFirstPartial ? kinds_in_row(mask, found, row)
                                                       : bit_of_entry(found);
        }
      }
    }
    return kind_among(kinds);
  }

  // `head_cells` are those of one key head.
  FMHA_HOST_DEVICE BlockKind kind_in_cells(const uint8_t* head_cells, Range rows,
                                           Range columns) const {
    if (columns.end <= 0) return BlockKind::kFull;
    int least = int(BlockKind::kFull),
        most = int(columns.begin < 0 ? BlockKind::kFull : BlockKind::kHidden);
    const int last_row = min((rows.end - 1) / kWordBits, cell_shape.rows - 1);
    const int last = min((columns.end - 1) / kWordBits, cell_shape.columns - 1);
#pragma unroll 1
    for (int row = min(rows.begin / kWordBits, last_row); row <= last_row; ++row) {
#pragma unroll 1
      for (int column = clamp(columns.begin / kWordBits, 0, last); column <= last; ++column) {
        const int cell = head_cells[int64_t{row} * cell_shape.columns + column];
        least = min(least, cell), most = max(most, cell);
      }
    }
    return least == most && most <= int(BlockKind::kFull) ? BlockKind(least) : BlockKind::kPartial;
  }

 private:
  static constexpr int kFewRows = 32;

  static FMHA_HOST_DEVICE int bit_of(BlockKind kind) { return 1 << int(kind); }

  static FMHA_HOST_DEVICE int bit_of_entry(int found) {
    return bit_of(found <= 0   ? BlockKind::kHidden
                  : found == 1 ? BlockKind::kFull
                               : BlockKind::kPartial);
  }

  FMHA_HOST_DEVICE const uint32_t* words_of(int mask, int row) const {
    const int64_t own_row = int64_t{mask} * word_shape.rows + clamp(row, 0, word_shape.rows - 1);
    return words + own_row * word_shape.columns;
  }

  // Where `words` has a row of the partial block whose entry is `found`.
  FMHA_HOST_DEVICE int row_in_words(int found, int row) const {
    return uint32_t(found - kFirstPartial) * block_rows + min(row % kBlockSide, block_rows - 1);
  }

  FMHA_HOST_DEVICE int kinds_in_row(int mask, int found, int row) const {
    struct alignas(16) Row {
      uint64_t low, high;
    };
    const Row own = *reinterpret_cast<const Row*>(words_of(mask, row_in_words(found, row)));
    return bit_of(!(own.low | own.high)    ? BlockKind::kHidden
                  : !~(own.low & own.high) ? BlockKind::kFull
                                           : BlockKind::kPartial);
  }

  FMHA_HOST_DEVICE uint32_t word(int mask, int row, int index) const {
    if (index < 0) return ~0u;
    if (table) {
      const int found = entry(mask, row >> 7, index / kBlockWords);
      if (found < kFirstPartial) return found > 0 ? ~0u : 0u;
      row = row_in_words(found, row);
      index %= kBlockWords;
    }
    return words_of(mask, row)[min(index, word_shape.columns - 1)];
  }
};

}  // namespace fmha
