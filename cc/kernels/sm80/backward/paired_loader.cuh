// A warpgroup's loads in the paired backward kernel: K and Q for dK's, V and dO for dV's.
#pragma once

#include "arch/mbarrier.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm80/backward/loads.cuh"

namespace fmha::sm80_backward {

template <Role kRole>
FMHA_DEVICE void sync_warpgroup() {
  sync_threads(kRole == Role::kDk ? 1 : 2, kWarpgroupThreads);
}

template <class Config, Role kRole>
class PairedLoader {
 public:
  FMHA_DEVICE PairedLoader(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  FMHA_DEVICE auto& tile_rows() const { return kIsDk ? shared_.keys : shared_.values; }
  // dO has one buffer, so its stage is always zero.
  FMHA_DEVICE auto& step_rows(int stage) const { return shared_.strips[kFirstBuffer + stage]; }
  FMHA_DEVICE QBlockStats& stats(int stage) const { return shared_.stats[kFirstBuffer + stage]; }

  // Claims a tile and starts its first loads. All threads call this, once done with the last tile's
  // operands.
  FMHA_DEVICE void begin(BackwardTile& tile) const {
    if (kIsDk && opaque(threadIdx.x) == 0) {
      tile.init(atomicAdd(problem_.scratch.tile_counter, 1), problem_, params_.scheduler,
                Config::kBlockM, Config::kBlockN);
      if (tile.exists()) shared_.sources = sources_of<typename Config::Element>(problem_, tile);
    }
    __syncthreads();
    if (any_lane(!tile.exists() || tile.blocks.empty())) return;
    const ForwardProblem& forward = problem_.forward;
    const RowSource source =
        kIsDk
            ? key_source(forward, tile, forward.key, forward.key_batch, 2 * forward.head_size)
            : key_source(forward, tile, forward.value, forward.value_batch, 2 * forward.value_size);
    copy_live_rows(tile_rows(), source, tile.first_key, tile.visibility.live_keys(),
                   thread_in_warpgroup());
    start(tile.first_step(), 0);
  }

  // One group of copies. Each warpgroup has its own statistics, to tell which rows to clear.
  FMHA_DEVICE void start(BackwardStep step, int stage) const {
    const StepSources& sources = shared_.sources;
    const uint32_t thread = thread_in_warpgroup();
    RowSource source = kIsDk ? sources.queries : sources.dout;
    source.first = row_address(source.first, step.head, source.bytes);
    const int first = step.block * Config::kBlockM;
    // Most blocks need no test of each row, which would double the instructions.
    if (any_lane((first < sources.live.begin) | (first + Config::kBlockM > sources.live.end))) {
      copy_live_rows(step_rows(stage), source, first, sources.live, thread);
    } else {
      source.first = row_address(source.first, first + copied_row(0, thread), source.step);
      const auto row_of = [](int index) { return index * kRowsCopiedAtOnce; };
      cp_async_rows(step_rows(stage), source, row_of, thread);
    }
    const int q_block = step.head * problem_.scratch.q_blocks_per_head + step.block;
    if (thread < sizeof(QBlockStats) / sizeof(uint4)) {
      cp_async(reinterpret_cast<uint4*>(&stats(stage)) + thread,
               reinterpret_cast<const uint4*>(sources.stats + q_block) + thread, true);
    }
    cp_async_commit();
  }

  // Waits for K or V, if NaN must be confined, and takes it out of the warp's own rows.
  FMHA_DEVICE void saturate_tile_rows() const {
    if (!problem_.confines_nan()) return;
    cp_async_wait<0>();
    sync_warpgroup<kRole>();
#pragma unroll 1
    for (int row = warp_in_warpgroup() * kWarpRows; row < Config::kBlockN; row += kChunkSide)
      saturate_rows<typename Config::Element>(tile_rows(), row);
  }

  // Waits for the warpgroup's loads, and clears the rows that may hold NaN.
  FMHA_DEVICE void finish(int stage) const {
    cp_async_wait<0>();
    sync_warpgroup<kRole>();
    if (any_lane(stats(stage).has_rows_to_clear)) {
      if (warp_in_warpgroup() == 0) clear_marked_rows(step_rows(stage), &stats(stage));
      sync_warpgroup<kRole>();
    }
  }

 private:
  static constexpr bool kIsDk = kRole == Role::kDk;
  static constexpr int kFirstBuffer = kIsDk ? 0 : Config::kStages;

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
};

}  // namespace fmha::sm80_backward
