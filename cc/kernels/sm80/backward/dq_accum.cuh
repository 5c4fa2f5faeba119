// dQ accumulation: all warps add dS K from registers to the cleared float32 `dq_accum`.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sm80/backward/config.cuh"

namespace fmha::sm80_backward {

template <class Config>
FMHA_DEVICE int ticket_at(const BackwardProblem& problem, const typename Config::Tile& tile,
                          int block) {
  if constexpr (Config::kHasBlockRuns) {
    return tile.ticket_at(problem.forward, block);
  } else {
    return tile.ticket_at(block, Config::kBlockM, Config::kBlockN);
  }
}

template <class Config>
FMHA_DEVICE int next_ticket_at(const BackwardProblem& problem, const typename Config::Tile& tile,
                               int block) {
  return 1 + (Config::kHasBlockRuns ? tile.first_key / Config::kBlockN
                                    : ticket_at<Config>(problem, tile, block));
}

// For reproducible results, tiles add to a q_block's dq_accum in ticket order. In `add`, all
// threads must sync before the first of them adds.
template <class Config, class Add>
FMHA_DEVICE void in_ticket_order(const BackwardProblem& problem, const typename Config::Tile& tile,
                                 const BackwardStep& place, Add add) {
  const int64_t q_block =
      problem.q_block_index(tile.batch, tile.first_head + place.head, place.block);
  const bool in_order = problem.forward.reproducible;
  if (in_order && opaque(threadIdx.x) == 0)
    semaphore_wait(problem.scratch.dq_semaphore + q_block,
                   ticket_at<Config>(problem, tile, place.block));
  __syncwarp();
  add(q_block);
  if (in_order) {
    __threadfence();
    __syncthreads();
    if (opaque(threadIdx.x) == 0)
      semaphore_store(problem.scratch.dq_semaphore + q_block,
                      next_ticket_at<Config>(problem, tile, place.block));
  }
}

// Writes a warp's rows of dS, from `first_row` on.
template <class Target, class Operand>
FMHA_DEVICE void share_ds(Target& target, int first_row, PackedFragment<Operand, kChunkSide>& ds) {
  const uint32_t lane = opaque(lane_index()), own_row = first_row + lane / 4;
#pragma unroll
  for (int index = 0; index < kLaneRows * kChunkSide / 8; ++index) {
    const int row = index % kLaneRows, pair = index / kLaneRows;
    if constexpr (std::is_same_v<Operand, Tf32>) {
      uint4& chunk = target.chunk_at(own_row + 8 * row, 16 * pair + lane % 4 / 2 * 8);
      reinterpret_cast<float2*>(&chunk)[lane % 2] = {ds.value_at(row, 2 * pair),
                                                     ds.value_at(row, 2 * pair + 1)};
    } else {
      uint4& chunk = target.chunk_at(own_row + 8 * row, 8 * pair);
      reinterpret_cast<uint32_t*>(&chunk)[lane % 4] = ds.at(row, pair);
    }
  }
}

// For one strip of K, which starts at `first_column`. Each warp takes 16 queries.
template <class Operand, class Ds>
FMHA_DEVICE void accumulate_dq_strip(const BackwardProblem& problem, Ds& ds, Strip& keys,
                                     int64_t q_block, int first_column) {
  const int first_query = opaque(threadIdx.x) / kWarpSize * kWarpRows;
  Fragment<kStripColumns<Operand>> terms[1] = {};
  if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll 2
    for (int depth = 0; depth < Strip::kRows; depth += 8) {
      uint32_t words[4];
      transposed_left_words(words, [&](int key, int query) {
        const uint4& chunk = ds.chunk_at(key, 2 * (first_query + query / 4 * 4));
        return reinterpret_cast<const uint32_t*>(&chunk + depth * Ds::kRowChunks)[query % 4];
      });
      mma_step_tf32(terms[0].values, words,
                    [&](int row, int chunk) { return keys.chunks[0][depth + row][chunk ^ row]; });
    }
    restore_tf32_columns<Operand>(terms[0]);
  } else {
    gemm_transposed_a<Operand>(terms, ds, first_query, keys, 0);
  }
  float* const dq_accum =
      problem.scratch.chunk(q_block, 0) + first_column * kChunkSide + opaque(threadIdx.x);
#pragma unroll
  for (int index = 0; index < kStripColumns<Operand> / 2; ++index)
    red_add_if(true, dq_accum + index * kWarpgroupThreads, terms[0].values[index]);
}

// For a warp's 32 queries, from the lane's `first` sum on. Each addition covers one cache line.
template <int kColumns>
FMHA_DEVICE void add_to_dq_accum(float* first, const Fragment<kColumns> (&terms)[2]) {
#pragma unroll
  for (int index = 0; index < kColumns; ++index) {
    red_add_if(true, first + index / 2 * kWarpgroupThreads + index % 2 * kWarpSize,
               terms[index % 2].values[index / 2]);
  }
}

// Here the warps are two by two: the squarer a warp's share, the less it reads.
template <class Config>
FMHA_DEVICE void accumulate_dq(const BackwardProblem& problem, const SharedStorage<Config>& shared,
                               int64_t q_block, int first_column) {
  constexpr int kDqColumns = Config::kDqColumns;
  const int warp = opaque(threadIdx.x) / kWarpSize;
  const int first_query = warp % 2 * 2 * kWarpRows, column = first_column + warp / 2 * kDqColumns;
  if (!Config::kIsTall && !any_lane(column < problem.scratch.chunks_per_q_block * kChunkSide))
    return;
  Fragment<kDqColumns> terms[2] = {};
  gemm_transposed_a<typename Config::Element>(terms, shared.ds, first_query, shared.keys, column);
  float* const dq_accum = problem.scratch.chunk(q_block, 0) + column * kChunkSide +
                          warp % 2 * 2 * kWarpSize + lane_index();
  add_to_dq_accum(dq_accum, terms);
}

}  // namespace fmha::sm80_backward
