// Arrays with an entry for each pair of a query and a key: the bias, its gradient, and the boolean
// mask. They are read at their own size, however they broadcast.
#pragma once

#include <cstdint>

#include "core/data_type.h"
#include "core/mask/row_info.h"

namespace fmha {

// Turns an index over some axes into one over an array that lacks a few of them.
struct AxisMap {
  static constexpr int kMaxRuns = 4;

  // Neighbouring axes that the array has.
  struct Run {
    FastDivmod inner, size;
    int stride;
  };

  Run runs[kMaxRuns];
  int run_count = 0;

  FMHA_HOST_DEVICE int at(int index) const {
    int result = 0;
#pragma unroll 1
    for (int each = 0; each < run_count; ++each) {
      const Run& run = runs[each];
      result += run.size.divmod(run.inner.divmod(index).quotient).remainder * run.stride;
    }
    return result;
  }
};

// [key heads of all batch elements, group heads, rows, columns]. Indices are clamped, so an axis of
// size 1 broadcasts.
struct PairShape {
  AxisMap key_heads;
  int group_heads, rows, columns;

  // `key_head` counts through the batch.
  FMHA_HOST_DEVICE int64_t first_of(int key_head) const {
    return int64_t{key_heads.at(key_head)} * group_heads * rows * columns;
  }

  // From the key head's first entry.
  FMHA_HOST_DEVICE int64_t row_offset(int head_in_group, int row) const {
    return (int64_t{min(head_in_group, group_heads - 1)} * rows + clamp(row, 0, rows - 1)) *
           columns;
  }
};

// In the backward pass its rows are keys, as those of the scores are. Rows are whole chunks of
// eight columns, and one chunk alone broadcasts.
struct BiasArray {
  static constexpr int kChunkColumns = 8;

  const void* values = nullptr;
  bool is_float32 = false;  // Or else of the inputs' type.
  PairShape shape;

  // Columns past the last read it again. That is how a single chunk broadcasts.
  FMHA_HOST_DEVICE uint32_t chunk_at(uint32_t first_column, int index) const {
    return min<uint32_t>(first_column / kChunkColumns + index, shape.columns / kChunkColumns - 1);
  }
};

struct MaskBits {
  static constexpr int kSide = 32;

  const uint32_t* words = nullptr;  // The lowest bit is the first of 32 keys.
  const uint8_t* cells;  // The `BlockKind` of 32 rows of a word, over all heads of the group.
  PairShape word_shape, cell_shape;

  // The 32 columns from `first` on, in one row of words. Those before the mask are visible.
  FMHA_HOST_DEVICE uint32_t bits(const uint32_t* row, int first) const {
    const auto word = [&](int index) {
      return index < 0 ? ~0u : row[min(index, word_shape.columns - 1)];
    };
    const uint64_t both = uint64_t{word((first >> 5) + 1)} << kSide | word(first >> 5);
    return static_cast<uint32_t>(both >> (first & 31));
  }

  // `head_cells` are those of one key head. Neither range is empty.
  FMHA_HOST_DEVICE BlockKind block_kind(const uint8_t* head_cells, Range rows,
                                        Range columns) const {
    if (columns.end <= 0) return BlockKind::kFull;
    int least = int(BlockKind::kFull),
        most = int(columns.begin < 0 ? BlockKind::kFull : BlockKind::kHidden);
    const int last_row = min((rows.end - 1) / kSide, cell_shape.rows - 1);
    const int last = min((columns.end - 1) / kSide, cell_shape.columns - 1);
#pragma unroll 1
    for (int row = min(rows.begin / kSide, last_row); row <= last_row; ++row) {
#pragma unroll 1
      for (int column = clamp(columns.begin / kSide, 0, last); column <= last; ++column) {
        const int cell = head_cells[int64_t{row} * cell_shape.columns + column];
        least = min(least, cell), most = max(most, cell);
      }
    }
    return least == most && most <= int(BlockKind::kFull) ? BlockKind(least) : BlockKind::kPartial;
  }
};

}  // namespace fmha
