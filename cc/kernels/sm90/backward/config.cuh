// Sizes and shared memory of the Hopper backward kernel.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "core/dispatch/sm90_backward_variants.h"
#include "core/scheduler/masked_backward_tile.h"

namespace fmha::sm90_backward {

using Plan = BackwardVariant::Plan;

inline constexpr int kConsumers = 2;  // Warpgroups.
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kWriters = 2;  // Warps that add to the query gradient, a step each in turn.

template <class ElementType, const BackwardVariant& kVariant>
struct Config {
  using Element = ElementType;
  static constexpr int kHeadSize = kVariant.head_size;
  static constexpr int kValueSize = kVariant.value_size;
  static constexpr int kBlockQueries = kVariant.block_queries;
  static constexpr int kTileKeys = kVariant.tile_keys();
  static constexpr int kOutStages = kVariant.out_stages;
  static constexpr int kSumStages = kVariant.sum_stages;
  static constexpr Plan kPlan = kVariant.plan;
  static constexpr bool kHasStretches = kVariant.scores != Scores::kPlain;
  static constexpr Scores kScores = kVariant.scores;

  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kHasStretches ? 40 : 24;
  static constexpr int kConsumerRegisters = kHasStretches ? 232 : 240;

  using Tile =
      std::conditional_t<kHasStretches, MaskedBackwardTile<kBlockQueries, kTileKeys>, BackwardTile>;
  using Keys = Panels<kTileKeys, kHeadSize>;
  using Values = Panels<kTileKeys, kValueSize>;
  using QueryBlock = Panels<kBlockQueries, kHeadSize>;
  using OutBlock = Panels<kBlockQueries, kValueSize>;
  using ScoreGradients = Panels<kTileKeys, kBlockQueries>;

  // Chunk c of a block's query gradient is its band c % kBands, and its panel c / kBands.
  static constexpr int kBands = kBlockQueries / kChunkSide;
  static constexpr int kChunks = kBands * Keys::kCount;
  // The lean plan gives each chunk its own buffer, or its stash would wait for the copy of the
  // chunk staged just before. That leaves room for only one buffer of dS.
  static constexpr int kScoreStages = kPlan == Plan::kLean ? 1 : 2;
  static constexpr int kChunkBuffers = kPlan == Plan::kLean ? kChunks : kConsumers;
  // For the mask and a large lse together, which spares most steps a jump. It takes a register.
  static constexpr bool kHasOneBranch = kScores != Scores::kDropout;
  // The others have no register left for it.
  static constexpr bool kRemembersVisibleKeys =
      kBands == 1 && (kHasStretches || kPlan == Plan::kStaggered);
  static_assert(kChunkSide == kPanelColumns && kChunks >= kConsumers && kWriters % kSumStages == 0);
  static_assert(kPlan != Plan::kLean || !kHasStretches);

  static FMHA_DEVICE int buffer_of(int chunk) {
    return kPlan == Plan::kLean ? chunk : chunk % kConsumers;
  }
};

template <class Config>
struct SharedMemory {
  typename Config::Keys keys;
  typename Config::Values values;
  typename Config::QueryBlock queries[2];
  typename Config::OutBlock out_gradients[Config::kOutStages];
  // They pass through here because the query gradient needs them transposed, and from all keys.
  typename Config::ScoreGradients score_gradients[Config::kScoreStages];
  // Chunks of the query gradient, as the registers hold them. Chunk c is warpgroup c % 2's.
  // Earlier in a step, stashed weights may wait here.
  float4 chunks[Config::kSumStages][Config::kChunkBuffers][kChunkElements / 4];
  BandStatistics statistics[2][Config::kBands];  // They come with the queries.
  typename Config::Tile tiles[2];
  // From one role to the other, as the registers hold them.
  float4 weights[Config::kPlan == Plan::kRoles ? Config::kBlockQueries * Config::kTileKeys / 4 : 1];

  Pipeline<2> tile_pipeline, query_pipeline;
  Pipeline<Config::kScoreStages> score_pipeline;
  Pipeline<1> key_pipeline, value_pipeline;
  Pipeline<Config::kOutStages> out_pipeline;
  Barrier chunk_staged[kWriters][Config::kChunks];
  Barrier chunk_free[Config::kSumStages][Config::kChunkBuffers];
  Barrier weights_given, unclean_keys_loaded, unclean_queries_loaded;

  FMHA_DEVICE void initialize() {
    constexpr int kRoleWarps = Config::kPlan == Plan::kRoles ? kWarpgroupWarps : kConsumerWarps;
    tile_pipeline.initialize(kConsumerWarps + kWriters + 1);
    query_pipeline.initialize(kConsumerWarps);
    score_pipeline.initialize(kConsumerWarps, kRoleWarps);
    key_pipeline.initialize(kConsumerWarps);
    value_pipeline.initialize(kConsumerWarps);
    out_pipeline.initialize(kConsumerWarps);
    for (auto& barriers : chunk_staged) {
      for (Barrier& barrier : barriers) barrier.init(kWarpgroupWarps);
    }
    for (auto& barriers : chunk_free) {
      for (Barrier& barrier : barriers) barrier.init(1);
    }
    weights_given.init(kWarpgroupWarps);
    unclean_keys_loaded.init(1);
    unclean_queries_loaded.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // Calls `work` with each tile that the scheduler announces, and its place in the pipelines of
  // keys and values. Lane 0 hands the tile back, so other lanes must be done with it when `work`
  // returns.
  template <class Work>
  FMHA_DEVICE void for_each_tile(Work work) {
    for (Cursor<2> cursor;; cursor.advance()) {
      tile_pipeline.wait(cursor);
      const auto& tile = tiles[cursor.stage()];
      if (!tile.exists()) return;
      if constexpr (Config::kHasStretches) {
        work(tile, Cursor<1>(tile.ordinal));
      } else {
        work(tile, Cursor<1>(cursor));
      }
      cursor.refresh();
      tile_pipeline.release(cursor);
    }
  }
};

}  // namespace fmha::sm90_backward
