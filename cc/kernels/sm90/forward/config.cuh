// Sizes and shared memory of the Hopper forward kernel.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "arch/wgmma.cuh"
#include "core/dispatch/sm90_forward_variants.h"
#include "kernels/common/score_mod/bias_staged.cuh"
#include "kernels/common/tile/forward/block_runs.cuh"
#include "kernels/common/tile/forward/handover.cuh"
#include "kernels/common/tile/forward/retry.cuh"
#include "kernels/sm90/forward/params.h"

namespace fmha::sm90_forward {

template <class ElementType, const Sm90ForwardVariant& kVariant, bool kIsForInference>
struct Config : FeaturesOf<kVariant> {
  using Element = ElementType;
  static constexpr int kHeadSize = kVariant.head_size;
  static constexpr int kValueSize = kVariant.value_size;
  static constexpr int kWgTiles = kVariant.wg_tiles;
  static constexpr int kBlockN = kVariant.block_n;
  static constexpr int kKeyStages = kVariant.key_stages;
  static constexpr int kQueryStages = kVariant.query_stages;
  static constexpr bool kEarlySoftmax = kVariant.early_softmax;
  static constexpr bool kIsPlanned = kVariant.always_has(kPlan);
  static constexpr bool kHasBlockRuns = kVariant.always_has(kRowTable);
  static constexpr bool kHasBlockLists = kVariant.always_has(kBlockLists);
  static constexpr bool kPacksGqa = kVariant.packs_gqa();
  static constexpr bool kIsMla = kVariant.always_has(kMla);
  static constexpr bool kIsWide = kVariant.is_wide();
  static constexpr bool kHasTangents = kVariant.always_has(kTangents);
  // A block fills so many buffers in turn: halves of its columns, or a primal and its tangent.
  static constexpr int kColumnParts = kIsWide ? 2 : 1, kParts = kHasTangents ? 2 : kColumnParts;
  static constexpr bool kWidens = kVariant.widens();
  static constexpr bool kIs8Bit = kVariant.always_has(k8BitKv) && !kWidens;  // Even the GEMMs.
  static constexpr bool kSplitsOutput = kIsMla || kIsWide;  // O's columns fill two warpgroups.
  // `Consumer` leaves a cache's scales to the warps before it where it can. The others apply them.
  static constexpr bool kFoldsScales = kWidens && !kSplitsOutput;
  static constexpr bool kStagesScales = kFoldsScales && kVariant.may_have(kPoolScales);
  static constexpr bool kKeepsResiduals = !kIsForInference && kVariant.may_have(kResiduals);
  // Whether it can do without exponentials if the call allows. Larger heads' GEMMs hide them.
  static constexpr bool kHasLinearExp = kVariant.always_has(kInt8Query) && kHeadSize <= 128;
  // Whether an MMA computes the row sums of the rounded P. Dropout changes P before the PV GEMM,
  // and the GEMMs of larger heads hide the lanes' additions. Three warpgroups with a plan have no
  // register left.
  static constexpr bool kSumsByMma =
      kHasLinearExp || (kKeepsResiduals && !kVariant.may_have(kDropout) && kHeadSize <= 128 &&
                        !(kWgTiles == 3 && kIsPlanned));
  // Where the tensor cores are idle half the time, it would only make warps wait for the slowest.
  static constexpr bool kHasPingPong = !kIs8Bit || kHeadSize > 128;
  static constexpr bool kMayRetry = !kIsForInference && kHasBlockRuns;
  // A cache widens to float16 in a quarter of the instructions that bfloat16 takes, and Q is
  // narrowed to match. Staged scales by token need the range of the query's own type.
  static constexpr bool kWidensToFloat16 = kWidens && !kStagesScales;
  using Widened = std::conditional_t<kWidensToFloat16, Float16, Element>;
  static constexpr bool kNarrowsQuery = !std::is_same_v<Widened, Element>;
  using QkElement =
      std::conditional_t<kIs8Bit, std::conditional_t<kVariant.always_has(kInt8Query), Int8, E4m3>,
                         Widened>;
  using Prob = std::conditional_t<kIs8Bit, E4m3, Widened>;

  // MLA's leader gives 64 columns of O to the follower, and holds the follower's columns of Q. That
  // leaves shared memory a third buffer for those of the latents. Masks and widening need the
  // registers for themselves.
  static constexpr bool kSplitsUnevenly = kIsMla && !kWidens && !kHasBlockRuns;
  static constexpr int kFollowerColumns = kValueSize / 2 + (kSplitsUnevenly ? 64 : 0);
  static constexpr int kValueStages = kIs8Bit ? 2 : kKeyStages + kSplitsUnevenly;
  // Those that PV reads. 8-bit values are transposed into them, and `o_accum` may need the room.
  static constexpr int kPvStages = !kIs8Bit ? kKeyStages : kValueSize > 128 ? 4 : 2;
  // Widening leaves the GEMMs too little of shared memory's bandwidth.
  static constexpr int kQColumnsInRegs = kSplitsUnevenly                        ? kFollowerColumns
                                         : kWidensToFloat16 && kHeadSize <= 128 ? 64
                                                                                : 0;

  static FMHA_DEVICE bool is_paged(const ForwardProblem& problem) {
    return kIsMla || kWidens || (Config::may_have(kPagedKv) && problem.is_paged());
  }
  static FMHA_DEVICE bool is_retry(const ScoreOptions& options) {
    return kMayRetry && options.retry.is_running;
  }

  // Copies and `SmemTile` count in 16 bits.
  static FMHA_HOST_DEVICE constexpr int columns_for(int size) { return kIs8Bit ? size / 2 : size; }
  static FMHA_HOST_DEVICE constexpr int stored_columns(int size) {
    return kIs8Bit || kWidens ? size / 2 : size;
  }

  // One producer warpgroup, which gives most of its registers to the consumers if there are
  // several. With 8-bit keys a last one transposes values, or widens keys and values.
  static constexpr bool kConverts = kIs8Bit || kWidens;
  static constexpr int kConsumerWGs = kSplitsOutput ? 2 : kWgTiles;
  static constexpr int kThreads = (1 + kConsumerWGs + kConverts) * kWarpgroupThreads;
  static constexpr bool kHasLargeProducer = kIsMla && !kWidens && !kSplitsUnevenly;
  static constexpr int kProducerRegisters = kHasLargeProducer ? 56 : kConsumerWGs == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConverts           ? 216
                                            : kHasLargeProducer ? 224
                                            : kConsumerWGs == 2 ? 232
                                                                : 160;
  static constexpr int kRegistersToLeader = kSplitsUnevenly ? 24 : 0;  // From the follower.
  // Threads that convert start with 128 registers.
  static constexpr int kMaxGemmWidth = kConverts ? 128 : kSplitsUnevenly ? 192 : 256;

  using PlainTile =
      std::conditional_t<kIsPlanned, PlannedForwardTile<kWgTiles>, ForwardTile<kWgTiles>>;
  using Finder = std::conditional_t<kHasBlockLists, BlockListFinder<kWgTiles>,
                                    BlockRunFinder<kWgTiles, kBlockN>>;
  using Tile = std::conditional_t<kHasBlockRuns, typename Finder::Tile, PlainTile>;
  using Scheduler = std::conditional_t<kIsPlanned, PlannedTileScheduler, DenseTileScheduler>;
  using Params =
      std::conditional_t<kHasTangents, TangentParams<Scheduler>, sm90_forward::Params<Scheduler>>;
  static constexpr int kFirstQueryColumn = kSplitsUnevenly ? kQColumnsInRegs : 0;
  using QueryTile = SmemTile<kWgTileRows, columns_for(kHeadSize) - kFirstQueryColumn>;
  // MLA's latents take both pipelines: V's for their first columns, and K's for the rest.
  static constexpr int kFirstKeyColumn = kIsMla ? kFollowerColumns : 0;
  using KeyBlock = SmemTile<kBlockN, columns_for(kHeadSize) / kColumnParts - kFirstKeyColumn>;
  using ValueBlock =
      SmemTile<kBlockN, kIsMla ? kFirstKeyColumn : columns_for(kValueSize) / kColumnParts>;
  // What a load fills of such a buffer.
  template <class Block>
  using Loaded = SmemTile<kBlockN, Block::kColumns / (kWidens ? 2 : 1)>;

  // Where each part of a block of keys or values, or of Q, is read.
  static FMHA_DEVICE const CUtensorMap& map_of(const Params& params, const CUtensorMap& primal,
                                               int part) {
    if constexpr (kHasTangents) {
      if (part > 0) return params.tangent_of(primal);
    }
    return primal;
  }
  template <class Block>
  static FMHA_DEVICE int first_column_of(int part) {
    return part % kColumnParts * Block::kColumns;
  }

  static_assert(kWgTiles >= 1 && kWgTiles <= 3 && (kIsPlanned || !kHasBlockRuns));
  static_assert(kHeadSize % 16 == 0 && kBlockN % 16 == 0);
  static_assert(!kHasBlockLists || (kWgTiles * kWgTileRows == MaskBits::kBlockSide &&
                                    kBlockN == MaskBits::kBlockSide));
};

// Announces tiles to the other warps, in a ring.
//
// Slots are never handed back. Every tile has a block, so the producer warp for K is at most
// kKeyStages + 1 tiles ahead of the slowest warp's GEMMs, and announcements, which wait for
// `next_tile_wanted`, one more. The slowest warp still needs the tile before, whose output it
// writes before it releases more keys. The second half of a split output may lag one tile more.
template <class Config>
class TileQueue {
 public:
  using Tile = typename Config::Tile;
  static constexpr int kBarriers = 8;
  static constexpr int kMinSlots =
      ceil_div(Config::kKeyStages, Config::kParts) + 3 + Config::kIsPlanned + Config::kSplitsOutput;
  // A power of two counts more cheaply, but the largest tiles must leave room for the rest.
  static constexpr int kSlots =
      Config::kHasBlockRuns && (Config::kSumsByMma || Config::kIsMla) ? kMinSlots : kBarriers;
  static_assert(kMinSlots <= kSlots && kSlots <= kBarriers);
  using Position = PipelineState<kBarriers>;

  FMHA_DEVICE void initialize() {
    for (Barrier& barrier : announced_) barrier.init(1);
  }

  template <class Fill>
  FMHA_DEVICE void announce(Position at, Fill fill) {
    fill(tiles_[at.count() % kSlots]);
    announced_[at.stage()].arrive();
  }

  // A whole warp.
  FMHA_DEVICE void announce_copy(Position at, const Tile& tile) {
    copy_with_warp(tiles_[at.count() % kSlots], tile);
    if (lane_index() == 0) announced_[at.stage()].arrive();
  }

  FMHA_DEVICE const Tile& wait_for(Position at) {
    announced_[at.stage()].wait(at.phase());
    return tiles_[at.count() % kSlots];
  }

 private:
  Tile tiles_[kSlots];
  Barrier announced_[kBarriers];
};

// What only the 8-bit kernels have.
template <class Config, bool kExists = Config::kIs8Bit>
struct SharedStorage8Bit {
  static constexpr bool kHasOAccum = Config::kValueSize <= 128;  // Or it is in global memory.

  // A transposed block of V. The stages lie side by side, since one may not fill a swizzle atom.
  using ValueBlock = SmemTile<Config::kValueSize, Config::kBlockN / 2>;

  SmemTile<Config::kValueSize, Config::kPvStages * ValueBlock::kColumns> values;
  std::conditional_t<Config::kHasLinearExp, wgmma::IntegerOffset, char> score_offset;
  float4 o_accum[kHasOAccum ? Config::kWgTiles * kWgTileRows * Config::kValueSize / 4 : 1];
  Pipeline<Config::kPvStages> pipeline;
  ClearedValues<Config::kBlockN> cleared_values[Config::kPvStages];
};

template <class Config>
struct SharedStorage8Bit<Config, false> {};

// What lies between the loads of 8-bit keys or values and the warpgroup that widens them.
template <class Config>
struct Landing {
  Barrier landed[Config::kKeyStages];
  alignas(8) float scales[Config::kKeyStages]
                         [Config::kStagesScales ? Config::kBlockN : 2];  // By token.
};

template <class Config>
struct SharedStorage {
  typename Config::QueryTile queries[Config::kWgTiles][Config::kQueryStages];
  typename Config::KeyBlock keys[Config::kKeyStages];
  typename Config::ValueBlock values[Config::kValueStages];
  std::conditional_t<Config::always_has(kBias),
                     BiasBuffers<Config::kBlockN>[Config::kWgTiles * kWarpgroupWarps], char>
      biases;

  TileQueue<Config> tiles;
  TileRow rows[Config::kWgTiles][kWgTileRows];  // The same for all tiles. Registers are too scarce.
  // Each warpgroup has its own pipeline, so that its next Q loads under the others' GEMMs.
  Pipeline<Config::kQueryStages> query_pipelines[Config::kWgTiles];
  Pipeline<Config::kKeyStages> key_pipeline;
  Pipeline<Config::kValueStages> value_pipeline;
  Barrier unclean_values_loaded, unchecked_values_loaded, next_tile_wanted;
  ClearedValues<Config::kBlockN> cleared_values[Config::kKeyStages];
  // memcheck ignores its strides of zero, and wants as many bytes again after it.
  std::conditional_t<Config::kSumsByMma, wgmma::RowSummer<typename Config::Prob>, char> row_summer;
  std::conditional_t<Config::kHasBlockRuns, typename Config::Finder, char> block_runs;
  SharedStorage8Bit<Config> bytes;
  std::conditional_t<Config::kSplitsOutput, Handover<typename Config::Prob, Config::kBlockN>, char>
      handover;
  std::conditional_t<Config::kWidens, Landing<Config>, char> key_landing, value_landing;

  // Waits for a free buffer, and returns the barrier for its loads.
  template <int kStages, class Landed>
  static FMHA_DEVICE Barrier& acquire(Pipeline<kStages>& pipeline, Landed& landing,
                                      PipelineState<kStages> at) {
    Barrier& full = pipeline.acquire(at);
    if constexpr (Config::kWidens) {
      return landing.landed[at.stage()];
    } else {
      return full;
    }
  }

  // Pages are loaded by all lanes of a warp.
  FMHA_DEVICE void initialize(bool is_paged) {
    const int producers = Config::kWidens ? kWarpgroupWarps : is_paged ? kWarpSize : 1;
    tiles.initialize();
    for (auto& pipeline : query_pipelines) pipeline.initialize(kWarpgroupWarps);
    key_pipeline.initialize(Config::kWgTiles * kWarpgroupWarps, producers);
    value_pipeline.initialize((Config::kIs8Bit ? 1 : Config::kWgTiles) * kWarpgroupWarps,
                              producers);
    if constexpr (Config::kIs8Bit)
      bytes.pipeline.initialize(Config::kWgTiles * kWarpgroupWarps, kWarpgroupWarps);
    if constexpr (Config::kWidens) {
      for (Barrier& landed : key_landing.landed) landed.init(kWarpSize);
      for (Barrier& landed : value_landing.landed) landed.init(kWarpSize);
    }
    if constexpr (Config::kSplitsOutput) handover.initialize();
    unclean_values_loaded.init(1);
    if constexpr (Config::kMayRetry) unchecked_values_loaded.init(producers);
    next_tile_wanted.init(Config::kHasBlockRuns ? 2 : 1);
    cutlass::arch::fence_barrier_init();
  }
};

}  // namespace fmha::sm90_forward
