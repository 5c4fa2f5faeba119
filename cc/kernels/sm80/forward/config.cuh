// Sizes and shared memory of the portable forward kernel.
#pragma once

#include "arch/cache_bytes.cuh"
#include "arch/cp_async.cuh"
#include "core/dispatch/sm80_variants.h"
#include "kernels/common/tile/forward/block_runs.cuh"
#include "kernels/common/tile/forward/retry.cuh"
#include "kernels/common/tile/strips.cuh"
#include "kernels/sm80/forward/params.h"

namespace fmha::sm80_forward {

template <class ElementType, const Sm80ForwardVariant& kVariant, bool kIsForInference>
struct Config : FeaturesOf<kVariant> {
  using Element = ElementType;
  using Params = sm80_forward::Params;
  using Shape = Sm80ForwardVariant::Shape;
  static constexpr int kHeadSize = kVariant.head_size;
  static constexpr int kValueSize = kVariant.value_size;
  static constexpr int kWgTiles = kVariant.wg_tiles;
  static constexpr int kWgTileRows = kVariant.wg_tile_rows();
  static constexpr int kBlockN = kVariant.block_n;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kCtasPerSm = kVariant.ctas_per_sm;
  static constexpr bool kIsWide = kVariant.shape == Shape::kWide;
  static constexpr bool kIsStreamed = kVariant.shape == Shape::kStreamed;
  static constexpr int kSliceColumns = kVariant.slice();
  static constexpr bool kHasTangents = kVariant.always_has(kTangents);
  static constexpr bool kPacksGqa = true;
  static constexpr bool kIsMla = kVariant.always_has(kMla);
  static constexpr int kKeyBytes = kVariant.always_has(k8BitKv) ? 1 : 2;

  // For `ScaledSoftmax`.
  static constexpr bool kKeepsResiduals = !kIsForInference && kVariant.may_have(kResiduals);
  using Prob = std::conditional_t<kVariant.always_has(kFloat32), Tf32, Element>;

  static constexpr bool kHasSharedCells = kKeepsResiduals && kWgTiles > 1;

  static FMHA_DEVICE bool is_retry(const ScoreOptions& options) { return options.retry.is_running; }

  using Tile = MaskedForwardTile<kWgTiles>;
  // Calls `visit` with the tag of the type that keys or values have in shared memory.
  template <class Visit>
  static FMHA_DEVICE void with_stored_type(DataType type, Visit visit) {
    if constexpr (kKeyBytes == 1) {
      with_byte_type(type, visit);
    } else {
      visit(TypeTag<Element>{});
    }
  }

  // A `SmemTile` counts columns in 16 bits.
  using Queries = SmemTile<kWgTiles * kWgTileRows, kHeadSize>;
  using KeyBlock = SmemTile<kBlockN, kHeadSize * kKeyBytes / 2>;
  using ValueBlock = SmemTile<kIsMla ? 8 : kBlockN, kIsMla ? 8 : kValueSize * kKeyBytes / 2>;
};

// What a CTA knows of its tile.
template <class Config>
struct TileState {
  TileRow rows[Config::kWgTiles * Config::kWgTileRows];
  BlockRunFinder<Config::kWgTiles, Config::kBlockN> block_runs;
  ClearedValues<Config::kBlockN> cleared_values;
  int entry;  // The plan's, for the latest tile.
  int slice;  // Of the output's columns.
  bool has_ended;
};

template <class Config, bool kIsStreamed = Config::kIsStreamed>
struct SharedStorage {
  typename Config::Queries queries;
  typename Config::KeyBlock keys[Config::kStages];
  typename Config::ValueBlock values[Config::kStages];  // Not used with MLA.

  // Where warps have the same rows, each puts its share of a block's S here.
  float4 scores[Config::kIsWide ? 1 : Config::kBlockN / 8][kWarpSize];
  TileState<Config> tile;
  RowSource key_source, value_source;
  float cells[Config::kWgTiles][2][Config::kHasSharedCells ? kWarpgroupThreads : 1];
};

template <class Config>
struct SharedStorage<Config, true> {
  static constexpr int kStageStrips = 4;

  Strip stages[Config::kStages][kStageStrips];
  TileState<Config> tile;
  RowSource sources[3][1 + Config::kHasTangents];  // Of Q, K and V, and their tangents.
};

}  // namespace fmha::sm80_forward
