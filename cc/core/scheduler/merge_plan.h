// Spreads a merge of attention states over threads.
#pragma once

#include "core/problem/merge_problem.h"

namespace fmha {

inline constexpr int kMergeThreads = 256;  // The most in a CTA.
// Two vectors a thread halve what addresses and weights cost for each byte.
inline constexpr int kMergeVectors = 2;

// A CTA's threads are [rows, part lanes, column lanes], each a power of two. A thread takes every
// `part_lanes()`th part, and of it `vector` columns at steps of `column_step()`.
struct MergePlan {
  int vector;
  int parts_in_flight;  // Parts that a thread starts to load before it uses the first.
  int column_bits, part_bits;
  int row_ctas, column_ctas;
  int cta_threads = kMergeThreads;

  struct Thread {
    int64_t row;  // May lie past the last.
    int part_lane, first_column;
  };

  FMHA_HOST_DEVICE int part_lanes() const { return 1 << part_bits; }
  FMHA_HOST_DEVICE int block_rows() const { return cta_threads >> (column_bits + part_bits); }
  FMHA_HOST_DEVICE int column_step() const { return (column_ctas << column_bits) * vector; }

  FMHA_HOST_DEVICE Thread thread_at(int row_block, int column_block, int thread) const {
    const int column_lane = thread & ((1 << column_bits) - 1);
    return {int64_t{row_block} * block_rows() + (thread >> (column_bits + part_bits)),
            (thread >> column_bits) & (part_lanes() - 1),
            ((column_block << column_bits) + column_lane) * vector};
  }
};

inline MergePlan plan_merge(const MergeProblem& problem, int num_sms) {
  MergePlan plan{};
  const int widest = 16 / bytes_of(problem.part_type);
  plan.vector = problem.size % widest == 0 ? widest : 1;
  const int vectors = problem.size / plan.vector;
  while (plan.column_bits < 5 && (kMergeVectors << plan.column_bits) < vectors) ++plan.column_bits;

  const int parts = ceil_div<int64_t>(problem.parts, problem.groups.value());
  plan.parts_in_flight = parts <= 2 ? 2 : 4;
  plan.column_ctas = 1;
  // Threads with so little to do wait less for their CTA's last if it is small.
  if (parts <= 2) plan.cta_threads = 64;

  // With few rows, memory is kept busy by splitting their parts over more lanes. Once a row fills a
  // CTA, its columns go to several. Separate parts may be overwritten in place, which is safe only
  // while one CTA reads and writes a row's lse.
  const int64_t wanted_threads = int64_t{num_sms} * 384;
  const auto threads = [&] {
    return int64_t{problem.rows} * plan.column_ctas << (plan.column_bits + plan.part_bits);
  };
  while (threads() < wanted_threads && plan.part_lanes() * plan.parts_in_flight < parts) {
    if (plan.block_rows() == 1) {
      if (plan.column_bits <= 1 || !problem.is_stacked) break;
      --plan.column_bits, plan.column_ctas *= 2;
    }
    ++plan.part_bits;
  }
  plan.row_ctas = ceil_div(problem.rows, plan.block_rows());
  return plan;
}

}  // namespace fmha
