// Sizes and shared memory of the Hopper backward kernel.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "core/dispatch/sm90_backward_variants.h"
#include "core/scheduler/masked_backward_tile.h"
#include "kernels/sm90/backward/params.h"

namespace fmha::sm90_backward {

using WgSchedule = Sm90BackwardVariant::WgSchedule;

inline constexpr int kConsumerWGs = 2;  // Warpgroups.
inline constexpr int kConsumerWarps = kConsumerWGs * kWarpgroupWarps;
inline constexpr int kWriters = Sm90BackwardVariant::kWriters;

template <class ElementType, const Sm90BackwardVariant& kVariant>
struct Config : FeaturesOf<kVariant> {
  using Element = ElementType;
  using Params = sm90_backward::Params;
  static constexpr int kHeadSize = kVariant.head_size;
  static constexpr int kValueSize = kVariant.value_size;
  static constexpr int kBlockM = kVariant.block_m;
  static constexpr int kBlockN = kVariant.block_n();
  static constexpr int kQueryStages = kVariant.query_stages();
  static constexpr int kDoutStages = kVariant.dout_stages;
  static constexpr int kDqStages = kVariant.dq_stages;
  static constexpr WgSchedule kWgSchedule = kVariant.wg_schedule;
  static constexpr bool kHasBlockRuns = kVariant.always_has(kRowTable);
  static constexpr bool kHasBlockLists = kVariant.always_has(kBlockLists);

  static constexpr int kThreads = (1 + kConsumerWGs) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kHasBlockRuns ? 40 : 24;
  static constexpr int kConsumerRegisters = kHasBlockRuns ? 232 : 240;

  using Tile = std::conditional_t<
      kHasBlockLists, ListedBackwardTile<kBlockM, kBlockN>,
      std::conditional_t<kHasBlockRuns, MaskedBackwardTile<kBlockM, kBlockN>, BackwardTile>>;
  using Keys = SmemTile<kBlockN, kHeadSize>;
  using Values = SmemTile<kBlockN, kValueSize>;
  using QueryBlock = SmemTile<kBlockM, kHeadSize>;
  using DoutBlock = SmemTile<kBlockM, kValueSize>;
  using DsTile = SmemTile<kBlockN, kBlockM>;

  // Chunk c of an M block's dQ is its q_block c % kQBlocks, and its swizzle atom c / kQBlocks.
  static constexpr int kQBlocks = kBlockM / kChunkSide;
  static constexpr int kChunks = kQBlocks * Keys::kAtoms;
  // `WgSchedule::kLean` gives each chunk its own buffer, or its stash would wait for the copy of
  // the chunk staged just before. That leaves room for only one buffer of dS.
  static constexpr int kDsStages = kWgSchedule == WgSchedule::kLean ? 1 : 2;
  static constexpr int kChunkBuffers = kWgSchedule == WgSchedule::kLean ? kChunks : kConsumerWGs;
  // With `WgSchedule::kPingPong`. Each column spares shared memory's bandwidth.
  static constexpr int kVColumnsInRegs = kHasBlockRuns ? 0 : 64;
  // One branch for the mask and a large lse together, which spares most steps a jump. It takes a
  // register.
  static constexpr bool kHasOneBranch = !kVariant.always_has(kDropout);
  // Whether mask bits last from one head's step to the next. The others have no register for it.
  static constexpr bool kRemembersVisibleKeys =
      kQBlocks == 1 && (kHasBlockRuns || kWgSchedule <= WgSchedule::kStaggered);
  static_assert(kChunkSide == SwizzleAtom::kColumns && kChunks >= kConsumerWGs &&
                kWriters % kDqStages == 0);
  static_assert(!kHasBlockLists || kWgSchedule <= WgSchedule::kStaggered);
  // It takes every run of blocks for a whole tile.
  static_assert(kWgSchedule != WgSchedule::kPingPong || !kHasBlockRuns || kHasBlockLists);
  static_assert(kWgSchedule != WgSchedule::kLean || !kHasBlockRuns);

  static FMHA_DEVICE int buffer_of(int chunk) {
    return kWgSchedule == WgSchedule::kLean ? chunk : chunk % kConsumerWGs;
  }
};

template <class Config>
struct SharedStorage {
  typename Config::Keys keys;
  typename Config::Values values;
  typename Config::QueryBlock queries[Config::kQueryStages];
  typename Config::DoutBlock dout[Config::kDoutStages];
  // dS passes through here because the dQ GEMM needs it transposed, and from all keys.
  typename Config::DsTile ds[Config::kDsStages];
  // Chunks of dQ, as the registers hold them. Chunk c is warpgroup c % 2's. Earlier in a step, a
  // stashed P may wait here.
  float4 chunks[Config::kDqStages][Config::kChunkBuffers][kChunkElements / 4];
  QBlockStats stats[Config::kQueryStages][Config::kQBlocks];  // They come with the queries.
  typename Config::Tile tiles[2];
  // P, from the dV warpgroup to the dK one, as the registers hold it.
  float4
      probs[Config::kWgSchedule == WgSchedule::kRoles ? Config::kBlockM * Config::kBlockN / 4 : 1];

  Pipeline<2> tile_pipeline;
  Pipeline<Config::kQueryStages> query_pipeline;
  Pipeline<Config::kDsStages> ds_pipeline;
  Pipeline<1> key_pipeline, value_pipeline;
  Pipeline<Config::kDoutStages> dout_pipeline;
  Barrier chunk_staged[kWriters][Config::kChunks];
  Barrier chunk_free[Config::kDqStages][Config::kChunkBuffers];
  Barrier probs_given, unclean_keys_loaded, unclean_queries_loaded;
  ListedBlock listed_blocks[Config::kQueryStages];  // They come with the queries too.

  FMHA_DEVICE void initialize() {
    constexpr int kRoleWarps =
        Config::kWgSchedule == WgSchedule::kRoles ? kWarpgroupWarps : kConsumerWarps;
    tile_pipeline.initialize(kConsumerWarps + kWriters + 1);
    query_pipeline.initialize(kConsumerWarps);
    ds_pipeline.initialize(kConsumerWarps, kRoleWarps);
    key_pipeline.initialize(kConsumerWarps);
    value_pipeline.initialize(kConsumerWarps);
    dout_pipeline.initialize(kConsumerWarps);
    for (auto& barriers : chunk_staged) {
      for (Barrier& barrier : barriers) barrier.init(kWarpgroupWarps);
    }
    for (auto& barriers : chunk_free) {
      for (Barrier& barrier : barriers) barrier.init(1);
    }
    probs_given.init(kWarpgroupWarps);
    unclean_keys_loaded.init(1);
    unclean_queries_loaded.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // Calls `work` with each tile that the scheduler announces, and its place in the pipelines of
  // keys and values. Lane 0 hands the tile back, so other lanes must be done with it when `work`
  // returns.
  template <class Work>
  FMHA_DEVICE void for_each_tile(Work work) {
    for (PipelineState<2> state;; state.advance()) {
      tile_pipeline.wait(state);
      const auto& tile = tiles[state.stage()];
      if (!tile.exists()) return;
      if constexpr (Config::kHasBlockRuns) {
        work(tile, PipelineState<1>(tile.ordinal));
      } else {
        work(tile, PipelineState<1>(state));
      }
      state.refresh();
      tile_pipeline.release(state);
    }
  }
};

}  // namespace fmha::sm90_backward
