// Sizes and shared memory of the portable backward kernel.
#pragma once

#include "arch/cp_async.cuh"
#include "core/dispatch/sm80_variants.h"
#include "core/scheduler/masked_backward_tile.h"
#include "kernels/common/tile/strips.cuh"
#include "kernels/sm80/backward/params.h"

namespace fmha::sm80_backward {

template <class ElementType, const Sm80BackwardVariant& kVariant>
struct Config : FeaturesOf<kVariant> {
  using Element = ElementType;
  using Operand = std::conditional_t<kVariant.always_has(kFloat32), Tf32, Element>;
  using Params = sm80_backward::Params;
  static constexpr int kBlockM = Sm80BackwardVariant::kBlockM, kQBlocks = 1;
  static constexpr int kBlockN = kVariant.block_n;
  static constexpr int kSquares = kBlockN / kChunkSide;  // Of S, each with 16 keys for each warp.
  static constexpr bool kIsPaired = kVariant.warpgroups == 2;
  static constexpr bool kIsTall = !kIsPaired && kSquares > 1;  // A warp has 32 keys of dK and dV.
  static constexpr int kThreads = kVariant.warpgroups * kWarpgroupThreads;
  static constexpr int kSize = kVariant.head_size;
  static constexpr bool kIsStreamed = kVariant.is_streamed();
  static constexpr int kSliceColumns = kVariant.slice();
  static constexpr int kStripColumns = kIsStreamed ? kSize : kVariant.strip;
  static constexpr int kStrips = kSize / kStripColumns;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kCtasPerSm = kVariant.ctas_per_sm;
  static constexpr Role kRole = kVariant.role;
  static constexpr bool kComputesDv = kRole == Role::kBoth || kRole == Role::kDv;
  static constexpr bool kComputesDk = kRole == Role::kBoth || kRole == Role::kDk;
  static constexpr bool kReadsValues = kRole != Role::kDv;
  static constexpr bool kRemembersVisibleKeys = false,
                        kHasOneBranch = false;  // No register is left.
  static constexpr bool kHasBlockRuns = kVariant.always_has(kRowTable);
  // The columns of dQ that a warp computes at a time.
  static constexpr int kDqColumns = kSize == 64 ? 32 : 64;
  // In a paired kernel, half of dP waits in the buffer for dS, which makes room for a second Q.
  static constexpr bool kDpBorrowsDs = kIsPaired && kSize == 128;

  using Tile =
      std::conditional_t<kHasBlockRuns, MaskedBackwardTile<kBlockM, kBlockN>, BackwardTile>;
  using Strip = SmemTile<kBlockM, kStripColumns>;
  static_assert(kVariant.value_size == kSize && kBlockM == kChunkSide);
  static_assert(kSquares == 1 || !kIsStreamed);
};

// Where a tile's steps find the rows of its first head.
struct StepSources {
  RowSource queries, dout;
  const QBlockStats* stats;
  Range live;
};

template <class Config, bool kIsStreamed = Config::kIsStreamed, bool kIsPaired = Config::kIsPaired>
struct SharedStorage {
  SmemTile<Config::kBlockN, Config::kSize> keys;
  SmemTile<Config::kBlockN, Config::kReadsValues ? Config::kSize : 8> values;
  typename Config::Strip strips[Config::kStages];
  // dS passes through here because the dQ GEMM needs it transposed, and from all keys. Earlier in a
  // step, a soft cap's derivatives may wait here.
  SmemTile<Config::kBlockN, Config::kBlockM> ds;
  alignas(16) QBlockStats stats[2];
  // Registers are too scarce for these.
  BackwardStep steps[2];  // The steps that `stats` belong to.
  uint32_t block_runs_begun;
  typename Config::Tile tiles[2];
  StepSources sources;
};

template <class Config>
struct SharedStorage<Config, true, false> {
  Strip stages[Config::kStages][2];
  SmemTile<Config::kBlockN, Config::kBlockM * sizeof(typename Config::Operand) / 2> ds;
  alignas(16) QBlockStats stats[Config::kStages];
  BackwardStep steps[Config::kStages];
  uint32_t block_runs_begun;
  typename Config::Tile tiles[2];
  StepSources sources;
  RowSource keys, values;
};

template <class Config>
struct SharedStorage<Config, false, true> {
  SmemTile<Config::kBlockN, Config::kSize> keys, values;
  typename Config::Strip strips[Config::kStages + 1];  // Q in all but the last, which has dO.
  SmemTile<Config::kBlockN, Config::kBlockM> probs, ds;
  // For each 16 keys, as registers hold it.
  float4 dp[Config::kBlockN / kWarpRows][kChunkSide / (Config::kDpBorrowsDs ? 16 : 8)][kWarpSize];
  alignas(16) QBlockStats stats[Config::kStages + 1];  // For each buffer of Q, and for dO's.
  BackwardTile tile, next_tile;
  StepSources sources;
  int* semaphore;  // Where the CTA waits to add to dq_accum, and with which ticket.
  int ticket;
};

}  // namespace fmha::sm80_backward
