// The kernel that starts a serving step: it rotates, quantizes and writes the new tokens, and
// clears the decode kernel's counters.
#pragma once

#include "core/problem/serving_step.h"
#include "kernels/kernel_image.h"

namespace fmha::append {

inline constexpr int kThreads = 128, kChunkColumns = 8;

// The grid is tokens by shares of their rows: any rotated queries, then keys, then values.
struct Params {
  ForwardProblem problem;
  ServingStep step;
  int* counters;  // Or null.
  int num_counters;
  int lane_bits;  // 2^lane_bits lanes share a row.
  int query_rows, rows, cta_rows;
};

KernelImage image();

}  // namespace fmha::append
