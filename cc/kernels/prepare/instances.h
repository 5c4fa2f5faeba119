// The small kernels that run before and after those of attention.
#pragma once

#include "core/problem/backward_problem.h"
#include "core/scheduler/planned_tile_scheduler.h"
#include "kernels/kernel_image.h"

namespace fmha::prepare {

struct PlanParams {
  ForwardProblem problem;
  PlannedTileScheduler scheduler;
};

// Makes the split-KV plan, in one CTA.
KernelImage plan_image(int sequences);

// Fills in the `ranges` of a BackwardProblem, which is its parameter.
KernelImage row_ranges_image();

struct BlockBoundsParams {
  static constexpr int kWarps = 4;  // Each takes an M block.

  BackwardProblem problem;
  int block_m, block_n;
  FastDivmod query_blocks;

  BlockBoundsParams(const BackwardProblem& problem, int block_m, int block_n)
      : problem(problem),
        block_m(block_m),
        block_n(block_n),
        query_blocks(ceil_div(problem.forward.queries, block_m)) {}

  int blocks() const { return ceil_div(problem.forward.batch * query_blocks.value(), kWarps); }
};

// Fills in the `block_bounds` of a BackwardProblem.
KernelImage block_bounds_image();

struct BlockListParams {
  static constexpr int kWarps = 4;  // Each makes a list.

  ForwardProblem problem;
  BlockBounds block_bounds = {};  // Only for the backward pass, as is `block_m`.
  int block_m = 0;
  int count = problem.batch * problem.key_heads * problem.options.lists.shape.group_heads *
              problem.options.lists.shape.rows;

  int blocks() const { return ceil_div(count, kWarps); }
};

// Fills in the problem's `BlockLists`.
KernelImage block_lists_image();

struct QBlockParams {
  static constexpr int kPreprocessThreads = 4 * kChunkSide;  // For a q_block: a quad for each row.
  static constexpr int kPostprocessThreads = 128;
  // In a `PassOverlap`, a CTA of the preprocess kernel fills an SM with so many q_blocks at a time.
  static constexpr int kOverlappedQBlocks = 3;

  BackwardProblem problem;
  // Rows of so many heads, which lie side by side in memory, are read together.
  FastDivmod adjacent_heads;
  FastDivmod query_heads, group_heads, q_blocks_per_head, chunks_per_q_block;
  FastDivmod keys, key_heads;
  FastDivmod row_threads;  // Those that reduce the partials of one row of dK and dV.
  int q_blocks_per_step, q_blocks, dq_ctas;

  // If so, a thread's floats in dq_accum lie a CTA's width apart, not four side by side.
  bool is_portable;

  QBlockParams(const BackwardProblem& problem, int block_m, bool is_portable)
      : problem(problem),
        adjacent_heads(problem.overlap.exists() ? problem.overlap.range_heads.value()
                                                : problem.forward.query_heads),
        query_heads(problem.forward.query_heads),
        group_heads(problem.forward.group_heads),
        q_blocks_per_head(problem.scratch.q_blocks_per_head),
        chunks_per_q_block(problem.scratch.chunks_per_q_block),
        keys(problem.forward.keys),
        key_heads(problem.forward.key_heads),
        row_threads((problem.forward.head_size + problem.forward.value_size) / 8),
        q_blocks_per_step(block_m / kChunkSide),
        q_blocks(problem.q_block_index(problem.forward.batch, 0, 0)),
        dq_ctas(q_blocks * chunks_per_q_block.value()),
        is_portable(is_portable) {}

  int postprocess_ctas() const {
    if (problem.splits.parts() == 1) return dq_ctas;
    return dq_ctas + ceil_div(split_rows() * row_threads.value(), kPostprocessThreads);
  }

  // The rows of dK and dV that have partials, if any do. They are few.
  FMHA_HOST_DEVICE int split_rows() const {
    return problem.key_rows() - problem.splits.last_wave.first_row;
  }
};

// Fills in the `QBlockStats`, and resets the semaphores and the tile counter. The inputs may be
// float32.
KernelImage preprocess_image(DataType input_type, DataType out_type, int value_size);

// The same for a `PassOverlap`, with a 16-bit output. The counters must be cleared before.
KernelImage overlapped_preprocess_image(DataType input_type);

// Turns dq_accum and the float32 partials into dQ, dK and dV.
KernelImage postprocess_image(DataType input_type);

}  // namespace fmha::prepare
