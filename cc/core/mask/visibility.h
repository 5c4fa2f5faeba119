// Causal, sliding-window and length masks: a query row sees one interval of keys, which moves with
// the row.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "core/limits.h"

namespace fmha {

// A query at position p sees the keys from p - left to p + right. Causal means right = 0.
struct Window {
  // Further than any 32-bit position is from any key.
  static constexpr int64_t kUnbounded = int64_t{1} << 32;

  int64_t left = kUnbounded, right = kUnbounded;
};

// Which keys the rows of one sequence see.
struct Visibility {
  int query_length, key_length;
  int begin_offset, end_offset;  // Row i sees [i + begin_offset, i + end_offset), within the keys.

  // Lengths are clamped to the capacities, so bad ones cannot lead out of bounds.
  static FMHA_HOST_DEVICE Visibility of(int query_capacity, int key_capacity, int query_length,
                                        int key_length, int first_query_position, Window window) {
    const int64_t lowest = -query_capacity, highest = key_capacity;
    return {clamp(query_length, 0, query_capacity), clamp(key_length, 0, key_capacity),
            static_cast<int>(clamp(first_query_position - window.left, lowest, highest)),
            static_cast<int>(clamp(first_query_position + window.right + 1, lowest, highest))};
  }

  // Both ends only rise with the row, which the functions below rely on.
  FMHA_HOST_DEVICE Range keys_of(int row) const {
    return {max(row + begin_offset, 0), clamp(row + end_offset, 0, key_length)};
  }

  FMHA_HOST_DEVICE bool is_live(int row) const { return is_below(row, query_length); }

  FMHA_HOST_DEVICE Range keys_of_live(int row) const {
    return is_live(row) ? keys_of(row) : Range{};
  }

  FMHA_HOST_DEVICE Range live_part(Range rows) const {
    return {max(rows.begin, 0), min(rows.end, query_length)};
  }

  FMHA_HOST_DEVICE Range keys_of_any(Range rows) const {
    const Range live = live_part(rows);
    if (live.empty()) return {0, 0};
    return {keys_of(live.begin).begin, keys_of(live.end - 1).end};
  }

  // Dead rows do not count, so a range without live rows sees everything.
  FMHA_HOST_DEVICE Range keys_of_all(Range rows) const {
    const Range live = live_part(rows);
    if (live.empty()) return {0, key_length};
    return {keys_of(live.end - 1).begin, keys_of(live.begin).end};
  }

  // No row sees the keys outside these, so they may hold anything.
  FMHA_HOST_DEVICE Range live_keys() const { return keys_of_any({0, query_length}); }

  // The same pairs, with keys as rows: its `keys_of` gives the queries that see a key.
  FMHA_HOST_DEVICE Visibility transposed() const {
    return {key_length, query_length, 1 - end_offset, 1 - begin_offset};
  }
};

}  // namespace fmha
