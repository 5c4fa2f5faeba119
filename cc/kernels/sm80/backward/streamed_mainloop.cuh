// The mainloop of the streamed backward kernel, for rows too long for shared memory to keep K and
// V: head sizes over 256, and TF32. Where registers cannot hold dK or dV, launches make a slice
// each.
#pragma once

#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/sm80/backward/dq_accum.cuh"
#include "kernels/sm80/backward/strip_loader.cuh"
#include "kernels/sm80/backward/tile_scheduler.cuh"

namespace fmha::sm80_backward {

template <class Config>
class StreamedMainloop {
 public:
  FMHA_DEVICE StreamedMainloop(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  FMHA_DEVICE void run() {
    for_each_block_run(params_, shared_, [&](const Tile& tile) FMHA_INLINE {
      if (!any_lane(problem_.forward.is_done(tile.batch, tile.key_head))) {
        if (tile.starts_its_keys()) dk_ = {}, dv_ = {};
        if (!tile.blocks.empty()) run_steps(tile);
        if (tile.ends_its_keys()) store(tile);
      }
      if constexpr (Config::may_have(kBias)) {
        if (tile.ends_its_keys() && tile.dbias_semaphore)
          semaphore_arrive_warp(tile.dbias_semaphore);
      }
    });
  }

 private:
  using Tile = typename Config::Tile;
  using Loader = StripLoader<Config>;
  using Operand = typename Config::Operand;
  using Square = Fragment<kChunkSide>;
  using PackedSquare = PackedFragment<Operand, kChunkSide>;

  static FMHA_DEVICE int first_row() { return opaque(threadIdx.x) / kWarpSize * kWarpRows; }

  // What `BackwardSoftmax` needs to know.
  struct Buffers {
    SharedStorage<Config>& shared;
    int slot;  // The step's.

    FMHA_DEVICE int first_key_of_warp() const { return first_row(); }
    FMHA_DEVICE const QBlockStats* stats() const { return shared.stats + slot; }
    FMHA_DEVICE void wait_for_ds_buffer() const {}
    FMHA_DEVICE auto& ds_buffer() const { return shared.ds; }
  };

  FMHA_DEVICE void run_steps(const Tile& tile) {
    Loader loader(params_, tile, shared_);
    Buffers buffers = {shared_, 0};
#pragma unroll 1
    do {
      run_step(tile, loader, buffers);
      buffers.slot = (buffers.slot + 1) % Config::kStages;
    } while (any_lane(shared_.steps[buffers.slot].block >= 0));
  }

  FMHA_DEVICE Square product(Loader& loader, Phase phase) const {
    Square acc = {};
#pragma unroll 1
    for (int strip = loader.strips_of(phase); strip > 0; --strip) {
      const Strip* const strips = loader.advance(phase);
      add_strip_product<Operand>(acc, strips[0], first_row(), strips[1]);
    }
    return acc;
  }

  FMHA_DEVICE void run_step(const Tile& tile, Loader& loader, Buffers& buffers) {
    Square scores = product(loader, Phase::kQk);
    const BackwardStep place = shared_.steps[buffers.slot];
    BackwardMask<Config> mask;
    BackwardSoftmax<Config, Buffers> softmax({problem_, buffers, tile, place},
                                             tile.interior.contains(place.block), mask);
    softmax.look_up(params_.scheduler);
    softmax.compute_probs(scores);

    PackedSquare ds;
    if constexpr (Config::kComputesDk) {
      Square dp = product(loader, Phase::kDp);
      softmax.draw_dropout();
      softmax.compute_ds(dp, scores);
      ds.round_from(dp);
      share_ds(shared_.ds, first_row(), ds);
    } else {
      softmax.draw_dropout();
    }
    if constexpr (Config::kComputesDv) {
      PackedSquare probs;
      probs.round_from(scores);
      softmax.drop(probs);
      accumulate_dv(loader, probs);
    }
    if constexpr (Config::kComputesDk) accumulate_dk_and_dq(tile, loader, buffers, ds);
  }

  FMHA_DEVICE void accumulate_dv(Loader& loader, const PackedSquare& probs) {
    Strip* strips;
#pragma unroll
    for (int strip = 0; strip < Loader::kSliceStrips; ++strip) {
      if (strip >= loader.strips_of(Phase::kDv)) break;
      if (strip % 2 == 0) strips = loader.advance(Phase::kDv);
      add_to_strip(dv_, strip, probs, strips[strip % 2]);
    }
  }

  FMHA_DEVICE void accumulate_dk_and_dq(const Tile& tile, Loader& loader, const Buffers& buffers,
                                        const PackedSquare& ds) {
    in_ticket_order<Config>(problem_, tile, shared_.steps[buffers.slot], [&](int64_t q_block) {
#pragma unroll
      for (int strip = 0; strip < Loader::kSliceStrips; ++strip) {
        if (strip >= loader.strips_of(Phase::kDk)) break;
        Strip* const strips = loader.advance(Phase::kDk);
        add_to_strip(dk_, strip, ds, strips[1]);
        accumulate_dq_strip<Operand>(problem_, shared_.ds, strips[0], q_block,
                                     params_.first_column + strip * kStripColumns<Operand>);
      }
    });
  }

  FMHA_DEVICE void store(const Tile& tile) {
    const DkvEpilogue<Config> results = {problem_, tile, first_row()};
    if constexpr (Config::kComputesDv) {
      restore_tf32_columns<Operand>(dv_);
      results.store_dv(dv_, params_.first_column);
    }
    if constexpr (Config::kComputesDk) {
      restore_tf32_columns<Operand>(dk_);
      results.store_dk(dk_, params_.first_column);
    }
  }

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  Fragment<Config::kSliceColumns> dk_ = {}, dv_ = {};
};

}  // namespace fmha::sm80_backward
