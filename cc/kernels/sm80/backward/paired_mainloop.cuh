// The mainloop of the paired backward kernel: one warpgroup for dK, and one for dV and dQ.
//
//   dK's   S = K Q^T     P        dS        dK += dS Q
//   dV's   dP = V dO^T   late dQ  dV += P dO           dQ += dS^T K
//
// P, dP and dS pass through shared memory, so a warp can own 64 by 64 of dK or dV, and read half as
// much as for 16 by 256. Only one warpgroup reads Q, and only the other dO, so each loads its own.
// One's GEMMs run under the other's softmax and loads.
#pragma once

#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/common/tile/stash.cuh"
#include "kernels/sm80/backward/paired_dq.cuh"
#include "kernels/sm80/backward/paired_loader.cuh"

namespace fmha::sm80_backward {

template <class Config, Role kRole>
class PairedMainloop {
 public:
  FMHA_DEVICE PairedMainloop(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared), loader_(params, shared) {}

  // No other CTA is there to fill a gap, so a tile's first loads run under the last one's stores.
  FMHA_DEVICE void run() {
    const BackwardTile& tile = shared_.tile;
    loader_.begin(shared_.next_tile);
    while (shared_.next_tile.exists()) {
      __syncthreads();
      if (kIsDk && warp_index() == 0) copy_with_warp(shared_.tile, shared_.next_tile);
      __syncthreads();
#pragma unroll
      for (Square& rows : acc_) rows = {};
      if (any_lane(!tile.blocks.empty())) {
        loader_.saturate_tile_rows();
        if constexpr (kIsDk) {
          run_dk_steps(tile);
        } else {
          run_dv_steps(tile);
        }
      }
      loader_.begin(shared_.next_tile);
      store(tile);
    }
  }

 private:
  using Element = typename Config::Element;
  using Square = Fragment<kChunkSide>;
  static constexpr bool kIsDk = kRole == Role::kDk;
  static constexpr int kSize = Config::kSize, kSquares = Config::kSquares;
  static constexpr int kAtoms = kSize / kChunkSide, kQuads = kChunkSide / 8;
  static constexpr bool kHasLateDq = PairedDq<Config>::kHasLateColumns;
  static_assert(!(kHasLateDq && Config::kDpBorrowsDs));
  static_assert(kSquares * kAtoms == kWarpgroupWarps && !Config::kHasBlockRuns);

  // One warpgroup signals each, and the other waits. Barriers 1 and 2 are the warpgroups' own.
  enum Barrier { kProbsFree = 3, kProbsReady, kDpFree, kDpReady, kDsReady };
  static FMHA_DEVICE void signal(Barrier barrier) { arrive_threads(barrier, Config::kThreads); }
  static FMHA_DEVICE void wait(Barrier barrier) { sync_threads(barrier, Config::kThreads); }

  // The warp's first key of S, and where its share of dK or dV begins.
  static FMHA_DEVICE int first_row(int square = 0) {
    return square * kChunkSide + warp_in_warpgroup() * kWarpRows;
  }
  static FMHA_DEVICE int first_acc_row() { return warp_in_warpgroup() / kAtoms * kChunkSide; }
  static FMHA_DEVICE int first_acc_column() { return warp_in_warpgroup() % kAtoms * kChunkSide; }

  // What `BackwardSoftmax` needs to know.
  struct Buffers {
    const QBlockStats* of_step;
    int square;

    FMHA_DEVICE int first_key_of_warp() const { return first_row(square); }
    FMHA_DEVICE const QBlockStats* stats() const { return of_step; }
  };

  FMHA_DEVICE bool advance(BackwardStep& step, const BackwardTile& tile) const {
    return any_lane(params_.scheduler.advance(step, tile.blocks));
  }

  FMHA_DEVICE void run_dk_steps(const BackwardTile& tile) {
    BackwardStep step = tile.first_step();
#pragma unroll 1
    for (int stage = 0;; stage ^= Config::kStages - 1) {
      loader_.finish(stage);
      if (Config::kDpBorrowsDs) signal(kDpFree);
      const auto& queries = loader_.step_rows(stage);
      Square scores[kSquares] = {};
      gemm_k_major_shallow<Element, kSize>(scores, left_rows(shared_.keys, first_row()), queries);
      share_probs_and_ds(tile, step, &loader_.stats(stage), scores);

      const bool has_next = advance(step, tile);
      if (Config::kStages == 2 && has_next) loader_.start(step, stage ^ 1);
      sync_warpgroup<kRole>();
      gemm_shared_a<Element>(acc_, shared_.ds, first_acc_row(), queries, first_acc_column());
      if (!has_next) return;
      if (Config::kStages == 1) sync_warpgroup<kRole>(), loader_.start(step, 0);
    }
  }

  FMHA_DEVICE void share_probs_and_ds(const BackwardTile& tile, BackwardStep step,
                                      const QBlockStats* stats, Square (&scores)[kSquares]) {
    const auto for_each_square = [&](auto work) FMHA_INLINE {
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        Buffers buffers = {stats, square};
        BackwardMask<Config> mask;
        BackwardSoftmax<Config, Buffers> softmax({problem_, buffers, tile, step},
                                                 tile.interior.contains(step.block), mask);
        work(softmax, square);
      }
    };
    const auto share = [&](auto& target, int square, const Square& values) FMHA_INLINE {
      PackedFragment<Element, kChunkSide> packed;
      packed.round_from(values);
      store_left(target, first_row(square), packed);
    };
    for_each_square([&](auto& softmax, int square) FMHA_INLINE {
      softmax.compute_probs(scores[square]);
      if (square == 0) wait(kProbsFree);
      share(shared_.probs, square, scores[square]);
    });
    signal(kProbsReady);
    wait(kDpReady);
    for_each_square([&](auto& softmax, int square) FMHA_INLINE {
      Square dp;
      unstash<kQuads>(dp, dp_memory(first_row(square)));
      softmax.compute_ds(dp, scores[square]);
      if (Config::kDpBorrowsDs) __syncwarp();
      share(shared_.ds, square, dp);
    });
    signal(kDsReady);
  }

  FMHA_DEVICE void run_dv_steps(const BackwardTile& tile) {
    const auto& dout = loader_.step_rows(0);
    PairedDq<Config> dq(problem_, shared_);
    BackwardStep step = tile.first_step();
#pragma unroll 1
    for (bool is_first = true, has_next = true; has_next; is_first = false) {
      loader_.finish(0);
      signal(kProbsFree);
      if (Config::kDpBorrowsDs) wait(kDpFree);
      share_dp(dout);
      // Once dP is announced, dS may be overwritten.
      if (kHasLateDq && !is_first) {
        dq.add_late([] { signal(kDpReady); });
      } else {
        signal(kDpReady);
      }
      dq.aim_at(tile, step);
      dq.wait_for_ticket(tile, step);
      has_next = advance(step, tile);
      wait(kProbsReady);
      gemm_shared_a<Element>(acc_, shared_.probs, first_acc_row(), dout, first_acc_column());
      wait(kDsReady);  // Which also tells that all warps are done with dO.
      if (has_next) loader_.start(step, 0);
      dq.add_early();
    }
    if (kHasLateDq) dq.add_late([] {});
  }

  // A warp takes 32 keys, whatever it has of S: the squarer its share, the less it reads.
  FMHA_DEVICE void share_dp(const typename Config::Strip& dout) {
    constexpr int kHalf = Config::kBlockN / 2, kColumns = kSquares * kChunkSide / 2;
    // Recomputed for each use, or ptxas spills.
    const auto first_key = [](int half) { return half * kHalf + first_row() % kHalf; };
    const auto first_query = [] { return first_row() / kHalf * kColumns; };
    Fragment<kColumns> dp[2] = {};
    gemm_k_major_shallow<Element, kSize, kHalf>(dp, left_rows(shared_.values, first_key(0)), dout,
                                                first_query());
#pragma unroll
    for (int half = 0; half < 2; ++half)
      stash<kColumns / 8>(dp[half], dp_memory(first_key(half), first_query() / 8));
  }

  // For 16 keys. Their own rows of dS may hold the second half.
  FMHA_DEVICE auto dp_memory(int first_key, int first_quad = 0) const {
    float4* const own = &shared_.dp[first_key / kWarpRows][first_quad][lane_index()];
    float4* const borrowed =
        reinterpret_cast<float4*>(shared_.ds.chunks[0][first_key]) + lane_index();
    return [=](int quad) -> float4& {
      constexpr int kOwnQuads = Config::kDpBorrowsDs ? kQuads / 2 : kQuads;
      return (quad < kOwnQuads ? own : borrowed)[quad % kOwnQuads * kWarpSize];
    };
  }

  FMHA_DEVICE void store(const BackwardTile& tile) {
#pragma unroll
    for (int group = 0; group < kChunkSide / kWarpRows; ++group) {
      const DkvEpilogue<Config> results = {problem_, tile, first_acc_row() + group * kWarpRows};
      if constexpr (kIsDk) {
        results.store_dk(acc_[group], first_acc_column());
      } else {
        results.store_dv(acc_[group], first_acc_column());
      }
    }
  }

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const PairedLoader<Config, kRole> loader_;
  Square acc_[kChunkSide / kWarpRows];
};

}  // namespace fmha::sm80_backward
