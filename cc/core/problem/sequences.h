// Varlen and the paged KV cache: how a batch element's tokens are divided among sequences.
#pragma once

#include <cstdint>
#include <numeric>

#include "core/mask/visibility.h"

namespace fmha {

// Boundaries (cu_seqlens) [batch, sequences + 1] on the device. They are clamped as they are read,
// so bad ones cannot lead out of bounds. They may still fall, which those who use them must look
// for.
struct Offsets {
  const int* values = nullptr;
  int sequences, tokens;
  bool has_first;  // Or else the first counts as 0.

  FMHA_HOST_DEVICE int at(int element, int index) const {
    return index == 0 && !has_first
               ? 0
               : clamp(values[int64_t{element} * (sequences + 1) + index], 0, tokens);
  }

  FMHA_HOST_DEVICE int first(int element) const { return at(element, 0); }
  FMHA_HOST_DEVICE int total(int element) const { return at(element, sequences); }

  // For a token from the first offset up to the total.
  FMHA_HOST_DEVICE int sequence_of(int element, int token) const {
    int low = 0, high = sequences;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      (at(element, middle) <= token ? low : high) = middle;
    }
    return low;
  }
};

// Where a sequence's tokens lie within its batch element. Paged keys count from 0.
struct Span {
  int first_query, queries, first_key, keys;

  FMHA_HOST_DEVICE bool falls() const { return queries < 0 || keys < 0; }

  // The queries are the sequence's last tokens.
  FMHA_HOST_DEVICE Visibility visibility(Window window) const {
    return Visibility::of(queries, keys, queries, keys, keys - queries, window);
  }
};

// How a pool lies in memory: N is a page's slots, H the KV heads, P the pages, and 2 stands for a
// key and its value in a joint pool. The attribute `page_layout` has these numbers.
enum class PageLayout { kNHD, kHND, kHPND, k2NHD, k2HND, kNH2D, kCount };

constexpr bool is_joint(PageLayout layout) { return layout >= PageLayout::k2NHD; }

// A paged KV cache. Its pool is an array of rows, each one token of one head.
struct Pages {
  static constexpr int kNone = -1, kMaxBoxRows = 32;

  const int* table = nullptr;    // [batch, sequences, table_width]
  const int* lengths = nullptr;  // [batch, sequences]
  int table_width, count;
  // A page outside the pool reads as zeros, and loads set this flag of the plan. If
  // `spoils_bad_sequences`, the combine kernel then makes NaN of the page's sequence.
  int* saw_bad_page;
  bool spoils_bad_sequences;
  FastDivmod size;
  int pool_rows, page_rows, slot_rows, head_rows;  // The rows from each of these to the next.
  int box_rows = 1;  // Of a TMA box. Blocks start at a multiple of this. 1 rules out TMA.

  // A box lies within a page, and is whole periods of the swizzle.
  static int box_rows_for(int size) { return size % 8 == 0 ? std::gcd(size, kMaxBoxRows) : 1; }

  // Once `count` and `size` are set. Returns the rows from a key to its value in a joint pool.
  int lay_out(PageLayout layout, int heads) {
    const int slots = size.value();
    page_rows = (is_joint(layout) ? 2 : 1) * slots * heads, pool_rows = count * page_rows;
    const bool has_slots_first = layout == PageLayout::kNHD || layout == PageLayout::k2NHD;
    slot_rows = has_slots_first ? heads : 1, head_rows = has_slots_first ? 1 : slots;
    if (layout == PageLayout::kHPND) page_rows = slots, head_rows = count * slots;
    if (layout == PageLayout::kNH2D) slot_rows = 2 * heads, head_rows = 2;
    return layout == PageLayout::kNH2D ? 1 : is_joint(layout) ? slots * heads : 0;
  }

  // A key outside `live` gets some entry of the sequence's table.
  FMHA_HOST_DEVICE int page_of(int sequence, int key, Range live) const {
    const uint32_t entry = size.divmod(max(min(key, live.end - 1), 0)).quotient;
    return (table + int64_t{sequence} * table_width)[entry];
  }

  FMHA_HOST_DEVICE int slot_of(int key) const { return size.divmod(key).remainder; }

  FMHA_HOST_DEVICE int in_all_pools(int pool, int page) const {
    return is_below(page, count) ? pool * count + page : kNone;
  }

  FMHA_HOST_DEVICE int first_row(int pool, int head) const {
    return pool * pool_rows + head * head_rows;
  }

  // `first` is the head's `first_row`.
  FMHA_HOST_DEVICE int row_of(int first, int page, int key) const {
    return is_below(page, count) ? first + page * page_rows + slot_of(key) * slot_rows : kNone;
  }
};

}  // namespace fmha
