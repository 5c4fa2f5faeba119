// Sizes and shared memory of the portable backward kernel.
#pragma once

#include "arch/cp_async.cuh"
#include "core/dispatch/sm80_variants.h"
#include "core/scheduler/masked_backward_tile.h"
#include "kernels/sm80/backward/params.h"

namespace fmha::portable_backward {

template <class ElementType, const PortableBackwardVariant& kVariant>
struct Config {
  using Element = ElementType;
  static constexpr int kBlockQueries = PortableBackwardVariant::kBlockQueries, kBands = 1;
  static constexpr int kTileKeys = PortableBackwardVariant::kTileKeys;
  static constexpr int kSize = kVariant.size;
  static constexpr int kStripColumns = kVariant.strip, kStrips = kSize / kStripColumns;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kResidents = kVariant.residents;
  static constexpr Role kRole = kVariant.role;
  static constexpr bool kKeepsValues = kRole == Role::kBoth || kRole == Role::kValues;
  static constexpr bool kKeepsKeys = kRole == Role::kBoth || kRole == Role::kKeys;
  static constexpr bool kReadsValues = kRole != Role::kValues;
  static constexpr bool kRemembersVisibleKeys = false,
                        kHasOneBranch = false;  // No register is left.
  static constexpr Scores kScores = kVariant.scores;
  static constexpr bool kHasStretches = kScores != Scores::kPlain;
  // Of the query gradient, that a warp computes at a time.
  static constexpr int kSumColumns = kSize == 64 ? 32 : 64;

  using Tile =
      std::conditional_t<kHasStretches, MaskedBackwardTile<kBlockQueries, kTileKeys>, BackwardTile>;
  using Strip = Panels<kBlockQueries, kStripColumns>;
  static_assert(kBlockQueries == kChunkSide && kTileKeys == kChunkSide);
};

// Where a tile's steps find the rows of its first head.
struct StepSources {
  RowSource queries, out_gradient;
  const BandStatistics* statistics;
  Range live;
};

template <class Config>
struct SharedMemory {
  Panels<Config::kTileKeys, Config::kSize> keys;
  Panels<Config::kTileKeys, Config::kReadsValues ? Config::kSize : 8> values;
  typename Config::Strip strips[Config::kStages];
  // They pass through here because the query gradient needs them transposed, and from all keys.
  // Earlier in a step, a soft cap's derivatives may wait here.
  Panels<Config::kTileKeys, Config::kBlockQueries> score_gradients;
  alignas(16) BandStatistics statistics[2];
  // Registers are too scarce for these.
  BackwardStep steps[2];  // Those of the statistics.
  uint32_t stretches_begun;
  typename Config::Tile tiles[2];
  StepSources sources;
};

}  // namespace fmha::portable_backward
