// The small kernels that run before and after those of attention.
#pragma once

#include "core/problem/backward_problem.h"
#include "core/scheduler/split_kv_plan.h"
#include "kernels/kernel_image.h"

namespace fmha::prepare {

struct PlanParameters {
  ForwardProblem problem;
  PlannedSchedule schedule;
};

// Makes the forward pass's plan, in one block.
KernelImage plan_image(int sequences);

// Fills in the `ranges` of a BackwardProblem, which is its parameter.
KernelImage row_ranges_image();

struct SightParameters {
  static constexpr int kWarps = 4;  // Each takes a block of queries.

  BackwardProblem problem;
  int block_queries, tile_keys;
  Divisor query_blocks;

  SightParameters(const BackwardProblem& problem, int block_queries, int tile_keys)
      : problem(problem),
        block_queries(block_queries),
        tile_keys(tile_keys),
        query_blocks(divide_rounding_up(problem.forward.queries, block_queries)) {}

  int blocks() const {
    return divide_rounding_up(problem.forward.batch * query_blocks.value(), kWarps);
  }
};

// Fills in the `sights` of a BackwardProblem.
KernelImage block_sights_image();

struct BandParameters {
  static constexpr int kGradientThreads = 128;

  BackwardProblem problem;
  Divisor query_heads, head_bands, band_chunks;
  Divisor row_threads;  // Those that add up the parts of a key and its value.
  int block_bands, sum_blocks;

  // Then a thread's sums lie a block's width apart, not four side by side.
  bool is_portable;

  BandParameters(const BackwardProblem& problem, int block_queries, bool is_portable)
      : problem(problem),
        query_heads(problem.forward.query_heads),
        head_bands(problem.scratch.head_bands),
        band_chunks(problem.scratch.band_chunks),
        row_threads((problem.forward.head_size + problem.forward.value_size) / 8),
        block_bands(block_queries / kChunkSide),
        sum_blocks(blocks() * band_chunks.value()),
        is_portable(is_portable) {}

  int blocks() const { return problem.forward.batch * query_heads.value() * head_bands.value(); }

  int gradient_blocks() const {
    if (problem.splits.parts() == 1) return sum_blocks;
    return sum_blocks + divide_rounding_up(key_rows() * row_threads.value(), kGradientThreads);
  }

  // Only for a pass with parts, which has few.
  FMHA_HOST_DEVICE int key_rows() const {
    return problem.forward.batch * problem.forward.keys * problem.forward.key_heads;
  }
};

// Fills in the statistics, and clears the counts.
KernelImage statistics_image(DataType input_type, DataType out_type, int value_size);

// Turns the float32 sums and parts into gradients.
KernelImage gradients_image(DataType input_type);

}  // namespace fmha::prepare
