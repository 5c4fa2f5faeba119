// dQ in the paired backward kernel, all of which dV's warpgroup adds to dq_accum.
//
// The first 128 columns follow dV, and hide the latency of the next dO. Any others are late: they
// fill the next step's wait for P. That also spreads the atomic adds, behind which loads from
// shared memory would queue.
#pragma once

#include "kernels/sm80/backward/dq_accum.cuh"
#include "kernels/sm80/backward/paired_loader.cuh"

namespace fmha::sm80_backward {

template <class Config>
class PairedDq {
 public:
  static constexpr int kEarlyColumns = 128;
  static constexpr bool kHasLateColumns = Config::kSize > kEarlyColumns;

  FMHA_DEVICE PairedDq(const BackwardProblem& problem, SharedStorage<Config>& shared)
      : problem_(problem), shared_(shared) {}

  FMHA_DEVICE void aim_at(const BackwardTile& tile, BackwardStep step) {
    dq_accum_ = problem_.scratch.chunk(q_block_of(tile, step), 0) + first_column() * kChunkSide +
                first_query() / kWarpRows * kWarpSize + lane_index();
  }

  // As in `in_ticket_order`. The warpgroup must sync before it adds.
  FMHA_DEVICE void wait_for_ticket(const BackwardTile& tile, BackwardStep step) const {
    if (problem_.forward.reproducible && thread_in_warpgroup() == 0) {
      shared_.semaphore = problem_.scratch.dq_semaphore + q_block_of(tile, step);
      shared_.ticket = ticket_at<Config>(problem_, tile, step.block);
      semaphore_wait(shared_.semaphore, shared_.ticket);
    }
    __syncwarp();
  }

  FMHA_DEVICE void add_early() const {
    add<0, kEarlyColumns>([] {});
    if (!kHasLateColumns) pass_ticket_on();
  }

  // Calls `release_ds` as soon as the buffer may be overwritten.
  template <class ReleaseDs>
  FMHA_DEVICE void add_late(ReleaseDs release_ds) const {
    add<kEarlyColumns, Config::kSize>(release_ds);
    pass_ticket_on();
  }

 private:
  using Element = typename Config::Element;

  // The warps are two by two: each has 32 queries, and 16 of every 32 columns.
  static FMHA_DEVICE int first_query() { return warp_in_warpgroup() % 2 * 2 * kWarpRows; }
  static FMHA_DEVICE int first_column() { return warp_in_warpgroup() / 2 * 16; }

  FMHA_DEVICE int64_t q_block_of(const BackwardTile& tile, BackwardStep step) const {
    return problem_.q_block_index(tile.batch, tile.first_head + step.head, step.block);
  }

  // With dS in registers, a few columns at a time read no more than all at once.
  template <int kFirst, int kEnd, class ReleaseDs>
  FMHA_DEVICE void add(ReleaseDs release_ds) const {
    PackedFragment<Element, Config::kBlockN> ds[2];
    load_transposed(ds, shared_.ds, first_query());
    release_ds();
#pragma unroll
    for (int column = kFirst; column < kEnd; column += 32) {
      const int chunk = column / kChunkSide;
      if (chunk > 0 && chunk >= problem_.scratch.chunks_per_q_block) return;
      Fragment<16> terms[2] = {};
      gemm_mn_major<Element>(terms, ds, shared_.keys, column + first_column());
      add_to_dq_accum(dq_accum_ + column * kChunkSide, terms);
    }
  }

  FMHA_DEVICE void pass_ticket_on() const {
    if (!problem_.forward.reproducible) return;
    __threadfence();
    sync_warpgroup<Role::kDv>();
    if (thread_in_warpgroup() == 0) semaphore_store(shared_.semaphore, shared_.ticket + 1);
    __syncwarp();
  }

  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  float* dq_accum_ = nullptr;  // The lane's first sum in the step's q_block.
};

}  // namespace fmha::sm80_backward
