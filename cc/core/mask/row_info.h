// The row table: the mask model for rows that differ in more than their positions. It has a
// `RowInfo` for each query row, which the caller works out from lengths, windows, ranges and runs
// of segment ids.
#pragma once

#include <climits>

#include "core/mask/visibility.h"

namespace fmha {

// A row sees up to two intervals: its own, and the global keys, which lie left of all rows' own.
enum KeyInterval { kOwnKeys, kGlobalKeys, kIntervalCount };

// Keys count through the batch element, except that paged ones count from their sequence's first.
// The kernels clamp them as they read, so a bad table cannot lead out of bounds.
struct alignas(16) RowInfo {
  Range keys[kIntervalCount];

  int segment;
  int is_scattered;  // Then keys of other segments lie in its intervals, and ids must be compared.
  int mask_origin;   // The key of the boolean mask's first column. It hides none before that.
  int position;

  // The counters of dropout's random bits. With `Dropout::has_offsets`, the sequence starts before
  // the call's rows and keys do.
  int first_key;  // Of the sequence.
  int index;      // Within the sequence.
  int stream;
  int unused;
};

// How much of a block of pairs is visible. The least of two is that of both masks together, or
// more.
enum class BlockKind { kHidden, kPartial, kFull };

// The keys that some rows see in one `KeyInterval`: any of the rows, and all of them.
struct KeyBounds {
  Range any = {INT_MAX, 0};  // Spans what each sees.
  Range all = {0, INT_MAX};

  FMHA_HOST_DEVICE void add(Range keys, bool is_scattered) {
    if (!keys.empty()) any = {min(any.begin, keys.begin), max(any.end, keys.end)};
    all = all.within(is_scattered ? Range{} : keys);
  }

  FMHA_HOST_DEVICE BlockKind block_kind(Range keys) const {
    if (all.begin <= keys.begin && keys.end <= all.end) return BlockKind::kFull;
    return any.within(keys).empty() ? BlockKind::kHidden : BlockKind::kPartial;
  }
};

}  // namespace fmha
