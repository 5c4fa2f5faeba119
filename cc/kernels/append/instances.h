// The kernel that starts a serving step: it rotates, quantizes and writes the new tokens, and
// clears the decode kernel's counters.
#pragma once

#include "core/problem/serving_step.h"
#include "kernels/kernel_image.h"

namespace fmha::append {

inline constexpr int kThreads = 128, kChunkColumns = 8;

// The decode kernel takes microseconds to find its work, in which DRAM would be idle. So some CTAs
// bring some of each sequence's live pages into L2, in parts that are contiguous.
struct Prefetch {
  int ctas, cta_parts;
  FastDivmod sequences, page_parts;
  int part_rows, part_stride;  // In rows.
  int page_end;                // The rows that a page spans.
  int left;                    // The keys that a sequence's last token and its window span.
  float spacing;  // Between the pages, as a share of the live ones. With 0 they are consecutive.
  bool has_value_pool;
};

// After the prefetching CTAs, the grid is tokens by shares of their rows: any rotated queries, then
// keys, then values.
struct Params {
  ForwardProblem problem;
  ServingStep step;
  int* counters;  // Or null.
  int num_counters;
  FastDivmod queries;
  int lane_bits;  // 2^lane_bits lanes share a row.
  int query_rows, rows, cta_rows;
  FastDivmod shares;
  Prefetch prefetch;
};

KernelImage image();

}  // namespace fmha::append
