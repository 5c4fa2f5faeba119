// The mainloop of the portable backward kernel: one CTA's way through its tiles.
#pragma once

#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sm80/backward/alibi_gradient.cuh"
#include "kernels/sm80/backward/dq_accum.cuh"
#include "kernels/sm80/backward/pipeline.cuh"
#include "kernels/sm80/backward/tile_scheduler.cuh"

namespace fmha::sm80_backward {

template <class Config>
class Mainloop {
 public:
  FMHA_DEVICE Mainloop(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  FMHA_DEVICE void run() {
    for_each_block_run(params_, shared_, [&](const Tile& tile) FMHA_INLINE {
      if (tile.starts_its_keys()) {
#pragma unroll
        for (int index = 0; index < kStrips * kSquares; ++index) {
          const int strip = index / kSquares, square = index % kSquares;
          dk_[strip][square] = {}, dv_[strip][square] = {};
        }
      }
      if (!tile.blocks.empty()) run_steps(tile);
      if (tile.ends_its_keys()) store(tile);
    });
  }

 private:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  using Square = Fragment<kChunkSide>;
  using PackedSquare = PackedFragment<Element, kChunkSide>;
  static constexpr int kStrips = Config::kStrips, kStripColumns = Config::kStripColumns;
  static constexpr int kSquares = Config::kSquares;
  static constexpr int kStripAtoms = Config::Strip::kAtoms, kDqColumns = Config::kDqColumns;

  // The warp's first key in the tile. It is worked out where it is needed, which spares a register.
  static FMHA_DEVICE int first_row(int square = 0) {
    return square * kChunkSide + opaque(threadIdx.x) / kWarpSize * kWarpRows;
  }

  // What `BackwardSoftmax` needs to know.
  struct Buffers {
    SharedStorage<Config>& shared;
    const Pipeline<Config>& pipeline;

    FMHA_DEVICE int first_key_of_warp() const { return first_row(); }
    FMHA_DEVICE const QBlockStats* stats() const { return pipeline.stats(); }
    FMHA_DEVICE void wait_for_ds_buffer() const {}
    FMHA_DEVICE auto& ds_buffer() const { return shared.ds; }
  };

  struct SquareBuffers : Buffers {
    int square;

    FMHA_DEVICE int first_key_of_warp() const { return first_row(square); }
  };

  FMHA_DEVICE void run_steps(const Tile& tile) {
    if (tile.starts_its_keys()) load_keys_and_values(problem_.forward, tile, shared_);
    Pipeline<Config> pipeline(params_, tile, shared_);
    if (tile.starts_its_keys() && problem_.confines_nan()) {
      cp_async_wait<0>();
      __syncthreads();
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        saturate_rows<Element>(shared_.keys, first_row(square));
        if constexpr (Config::kReadsValues)
          saturate_rows<Element>(shared_.values, first_row(square));
      }
    }
#pragma unroll 1
    do {
      if constexpr (kSquares == 1) {
        run_step(tile, pipeline);
      } else {
        run_tall_step(tile, pipeline);
      }
    } while (pipeline.has_another_step());
  }

  FMHA_DEVICE void run_step(const Tile& tile, Pipeline<Config>& pipeline) {
    Buffers buffers = {shared_, pipeline};

    Square scores[1] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      gemm_k_major<Element, Element, kStripColumns>(
          scores, left_rows(shared_.keys, first_row(), strip * kStripAtoms), pipeline.take(strip));
    }
    if constexpr (!Config::kComputesDv) __syncwarp();  // Or ptxas reads this early, and spills.
    const BackwardStep place = pipeline.step();
    BackwardMask<Config> mask;
    BackwardSoftmax<Config, Buffers> softmax({problem_, buffers, tile, place},
                                             tile.interior.contains(place.block), mask);
    softmax.look_up(params_.scheduler);
    softmax.compute_probs(scores[0]);
    PackedSquare probs;
    probs.round_from(scores[0]);
    if constexpr (Config::kComputesDv) softmax.draw_dropout();

    Square dp[1] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto& dout = pipeline.take(kStrips + strip);
      if constexpr (Config::kComputesDv) {
        PackedSquare kept[] = {probs};  // Per strip, to spare registers in between.
        softmax.drop(kept[0]);
        gemm_mn_major<Element>(dv_[strip], kept, dout);
      }
      if constexpr (Config::kReadsValues) {
        gemm_k_major<Element, Element, kStripColumns>(
            dp, left_rows(shared_.values, first_row(), strip * kStripAtoms), dout);
      }
    }
    if constexpr (!Config::kComputesDv) softmax.draw_dropout();  // Earlier, it would spill.
    if constexpr (Config::kComputesDk) {
      softmax.compute_ds(dp[0], scores[0]);
      finish_step(tile, pipeline, dp[0]);
    } else if constexpr (Config::kRole == Role::kDslopes) {
      softmax.compute_dlogits(dp[0], scores[0]);
      const SlopeSums<Config> sums(shared_, softmax.step(), scores[0], dp[0]);
      in_ticket_order<Config>(problem_, tile, place, [&](int64_t) {
        __syncthreads();
        sums.add_to(problem_, tile, place);
      });
    }
  }

  FMHA_DEVICE void finish_step(const Tile& tile, Pipeline<Config>& pipeline,
                               const Square& ds_float) {
    PackedSquare ds[1];
    ds[0].round_from(ds_float);
    share_ds(shared_.ds, first_row(), ds[0]);
    in_ticket_order<Config>(problem_, tile, pipeline.step(), [&](int64_t q_block) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        gemm_mn_major<Element>(dk_[strip], ds, pipeline.take(2 * kStrips + strip));
        if (const int end = (strip + 1) * kStripColumns; end % (2 * kDqColumns) == 0) {
          accumulate_dq(problem_, shared_, q_block, end - 2 * kDqColumns);
        }
      }
    });
  }

  // With 32 keys to a warp, a fragment of Q or dO feeds twice as many MMAs. That is not so for dP,
  // since registers hold only one square of it.
  FMHA_DEVICE void run_tall_step(const Tile& tile, Pipeline<Config>& pipeline) {
    static_assert(kStrips == 1 && Config::kRole == Role::kBoth && !Config::kHasBlockRuns);
    Square scores[kSquares] = {};
    gemm_k_major_shallow<Element, kStripColumns>(scores, left_rows(shared_.keys, first_row()),
                                                 pipeline.take(0));
    const BackwardStep place = pipeline.step();
    const auto& dout = pipeline.take(1);
    PackedSquare probs[kSquares];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      SquareBuffers buffers = {{shared_, pipeline}, square};
      BackwardMask<Config> mask;
      BackwardSoftmax<Config, SquareBuffers> softmax({problem_, buffers, tile, place},
                                                     tile.interior.contains(place.block), mask);
      softmax.compute_probs(scores[square]);
      Square dp[1] = {};
      gemm_k_major_shallow<Element, kStripColumns>(dp, left_rows(shared_.values, first_row(square)),
                                                   dout);
      softmax.compute_ds(dp[0], scores[square]);
      probs[square].round_from(scores[square]);
      PackedSquare ds;
      ds.round_from(dp[0]);
      store_left(shared_.ds, first_row(square), ds);
    }
    gemm_mn_major<Element>(dv_[0], probs, dout);
    in_ticket_order<Config>(problem_, tile, pipeline.step(), [&](int64_t q_block) {
      gemm_shared_a<Element, kChunkSide>(dk_[0], shared_.ds, first_row(), pipeline.take(2), 0);
      accumulate_dq(problem_, shared_, q_block, 0);
    });
  }

  FMHA_DEVICE void store(const Tile& tile) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const DkvEpilogue<Config> results = {problem_, tile, first_row(square)};
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int column = strip * kStripColumns;
        if constexpr (Config::kComputesDv) results.store_dv(dv_[strip][square], column);
        if constexpr (Config::kComputesDk) results.store_dk(dk_[strip][square], column);
      }
    }
    if constexpr (Config::may_have(kBias)) {
      if (tile.dbias_semaphore) semaphore_arrive_warp(tile.dbias_semaphore);
    }
  }

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  Fragment<kStripColumns> dk_[kStrips][kSquares] = {}, dv_[kStrips][kSquares] = {};
};

}  // namespace fmha::sm80_backward
