// The backward postprocess kernel: converts dq_accum to dQ, and reduces the partials of dK and dV.
#include "arch/atomics.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "core/problem/dkv_partials.h"
#include "kernels/common/tile/store.cuh"
#include "kernels/prepare/q_blocks.cuh"

namespace fmha::prepare {
namespace {

FMHA_DEVICE void wait_for_dq_accum(const BackwardProblem& problem, const QBlock& q_block) {
  const PassOverlap& overlap = problem.overlap;
  const int range = problem.head_range_of(q_block.batch, q_block.head);
  if (!overlap.exists() || range >= overlap.whole_ranges) return wait_for_prior_kernel();
  if (threadIdx.x == 0) semaphore_wait(overlap.accumulated + range, overlap.range_arrivals);
  __syncthreads();
}

template <class Element>
FMHA_DEVICE void convert_dq(const QBlockParams& params) {
  const BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  const bool overlaps = problem.overlap.exists();
  const auto [number, atom] =
      params.chunks_per_q_block.divmod(overlaps ? blockIdx.x : reversed_cta(params.dq_ctas));
  const QBlock q_block = q_block_at(params, number);
  wait_for_dq_accum(problem, q_block);
  const int key_head = params.group_heads.divmod(q_block.head).quotient;
  if (forward.is_done(q_block.batch, key_head)) return;
  const int first_token = q_block.first_token + threadIdx.x / kWarpSize * kWarpRows;
  const auto is_empty = [&](int row) {
    const int token = first_token + row_in_warp(row);
    const int64_t first_q_block = q_block.index & -int64_t{params.q_blocks_per_step};
    return !problem.may_see_a_key(q_block.batch, token) ||
           (problem.block_bounds.exist() && !params.is_portable &&
            problem.scratch.dq_semaphore[first_q_block] == 0);
  };
  const bool empty[kLaneRows] = {is_empty(0), is_empty(1)};

  // No tile has written the dq_accum of a q_block that sees nothing.
  Fragment<kChunkSide> sums = {};
  if (params.is_portable) {
    const float* source = problem.scratch.chunk(q_block.index, atom) + threadIdx.x;
#pragma unroll
    for (int index = 0; index < kChunkSide / 2; ++index)
      sums.values[index] = source[index * kWarpgroupThreads];
  } else if (!empty[0] || !empty[1]) {
    const auto* source =
        reinterpret_cast<const float4*>(problem.scratch.chunk(q_block.index, atom));
#pragma unroll
    for (int group = 0; group < kChunkSide / 8; ++group) {
      const float4 four = source[group * kWarpgroupThreads + threadIdx.x];
      float* values = sums.values + 4 * group;
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
  }
  const float factor = problem.dq_factor(q_block.batch, key_head);
  sums.scale_rows({factor, factor});
  sums.clear_rows(empty);

#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int token = first_token + row_in_warp(row);
    const int64_t first =
        forward.row_index(q_block.batch, token, q_block.head) * forward.head_size +
        atom * kChunkSide;
    const int columns = token < forward.queries ? forward.head_size - atom * kChunkSide : 0;
    store_row<Element>(problem.dq_type, problem.dq, first, columns, sums, row);
  }
}

// A thread takes four columns from each half of a key or a value. The order is fixed, so results
// repeat exactly.
template <class Element>
FMHA_DEVICE void reduce_dkv_partials(const QBlockParams& params) {
  constexpr int kInFlight = 4;
  const BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  const int thread = (blockIdx.x - params.dq_ctas) * blockDim.x + threadIdx.x;
  const auto [row, in_row] = params.row_threads.divmod(thread);
  if (row >= params.split_rows()) return;
  const auto [head, key] = params.keys.divmod(problem.splits.last_wave.first_row + row);
  const auto [batch, key_head] = params.key_heads.divmod(head);
  if (forward.is_done(batch, key_head)) return;
  const bool is_key = 8 * in_row < forward.head_size;
  const int size = is_key ? forward.head_size : forward.value_size,
            parts = problem.splits.partials();
  const int column = 4 * in_row - (is_key ? 0 : forward.head_size / 2);
  const auto array_in = [&](const DkvArrays& both) { return is_key ? both.keys : both.values; };

  const float* source = static_cast<const float*>(array_in(DkvPartials{problem}.arrays())) +
                        int64_t{row} * parts * size + column;
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = 0; first < parts; first += kInFlight) {
    Vector<float, 4> terms[2 * kInFlight] = {};
#pragma unroll
    for (int half = 0; half < 2 * kInFlight; ++half, source += size / 2) {
      if (first + half / 2 < parts) terms[half] = Vector<float, 4>::load_once(source);
    }
#pragma unroll
    for (int each = 0; each < 8 * kInFlight; ++each) {
      sums[each / 4 % 2][each % 4] += terms[each / 4][each % 4];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t index = problem.dkv_row(batch, key, key_head) * size + half * size / 2 + column;
    if (problem.dkv.type == DataType::kFloat32) {
      store_rounded(static_cast<float*>(array_in(problem.dkv)) + index, sums[half]);
    } else {
      store_rounded(static_cast<Element*>(array_in(problem.dkv)) + index, sums[half]);
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarpgroupThreads, 8)
    backward_postprocess(const __grid_constant__ QBlockParams params) {
  if (blockIdx.x < params.dq_ctas) {
    convert_dq<Element>(params);
  } else {
    wait_for_prior_kernel();
    reduce_dkv_partials<Element>(params);
  }
}

}  // namespace

KernelImage postprocess_image(DataType input_type) {
  static_assert(QBlockParams::kPostprocessThreads == kWarpgroupThreads);
  return image_of(input_type == DataType::kFloat16 ? &backward_postprocess<Float16>
                                                   : &backward_postprocess<Bfloat16>,
                  kWarpgroupThreads);
}

}  // namespace fmha::prepare
