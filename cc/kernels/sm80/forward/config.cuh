// Sizes and shared memory of the portable forward kernel.
#pragma once

#include "arch/cp_async.cuh"
#include "core/dispatch/sm80_variants.h"
#include "kernels/common/tile/forward/block_runs.cuh"
#include "kernels/common/tile/forward/retry.cuh"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/sm80/forward/params.h"

namespace fmha::portable_forward {

template <class ElementType, const PortableForwardVariant& kVariant, bool kIsForInference>
struct Config {
  using Element = ElementType;
  using Shape = PortableForwardVariant::Shape;
  static constexpr int kHeadSize = kVariant.head_size;
  static constexpr int kValueSize = kVariant.value_size;
  static constexpr int kSlabs = kVariant.slabs;
  static constexpr int kSlabRows = kVariant.slab_rows();
  static constexpr int kBlockKeys = kVariant.block_keys;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kResidents = kVariant.residents;
  static constexpr bool kIsWide = kVariant.shape == Shape::kWide;
  static constexpr bool kIsLatent = kVariant.shape == Shape::kLatent;
  static constexpr int kKeyBytes = kVariant.has_8_bit_keys ? 1 : 2;

  // For `Weigher`.
  static constexpr Scores kOptions = kVariant.scores;
  static constexpr bool kHasScales = kVariant.has_8_bit_keys, kMayLackRows = true;
  static constexpr bool kKeepsResiduals = !kIsForInference && !kIsLatent;
  using Weight = Element;

  static constexpr bool kHasSharedCells = kKeepsResiduals && kSlabs > 1;

  using Tile = MaskedTile<kSlabs>;
  using Stored = std::conditional_t<kVariant.has_8_bit_keys, E4m3, Element>;
  // `Panels` count in 16 bits.
  using Queries = Panels<kSlabs * kSlabRows, kHeadSize>;
  using KeyBlock = Panels<kBlockKeys, kHeadSize * kKeyBytes / 2>;
  using ValueBlock = Panels<kIsLatent ? 8 : kBlockKeys, kIsLatent ? 8 : kValueSize * kKeyBytes / 2>;
};

template <class Config>
struct SharedMemory {
  typename Config::Queries queries;
  typename Config::KeyBlock keys[Config::kStages];
  typename Config::ValueBlock values[Config::kStages];  // Not used if the values are latent.

  // Where warps have the same rows, each puts its share of a block's products here.
  float4 products[Config::kIsWide ? 1 : Config::kBlockKeys / 8][kWarpThreads];
  TileRow rows[Config::kSlabs * Config::kSlabRows];
  StretchFinder<Config::kSlabs, Config::kBlockKeys> stretches;
  RowSource key_source, value_source;
  ClearedValues<Config::kBlockKeys> cleared_values;
  float cells[Config::kSlabs][2][Config::kHasSharedCells ? kWarpgroupThreads : 1];
  int entry;  // The plan's, for the latest tile.
  bool has_ended;
};

}  // namespace fmha::portable_forward
