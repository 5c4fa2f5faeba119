// The mainloop of the portable forward kernel: one CTA's way through its tiles.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sm80/forward/loads.cuh"
#include "kernels/sm80/forward/tile_scheduler.cuh"

namespace fmha::sm80_forward {

template <class Config>
class Mainloop {
 public:
  FMHA_DEVICE Mainloop(const Params& params, SharedStorage<Config>& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        tile_(shared.tile.block_runs.latest()),
        warp_(warp_index()) {
    if constexpr (Config::kHasSharedCells) {
#pragma unroll
      for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile)
        softmaxes_[wg_tile].use_cells({shared.cells[wg_tile][0]}, {shared.cells[wg_tile][1]});
    }
  }

  FMHA_DEVICE void run() {
    for (bool is_first = true;; is_first = false) {
      if (warp_index() == 0) {
        find_block_run(params_, shared_.tile, is_first,
                       [&] { find_sources(problem_, tile_, shared_); });
      }
      __syncthreads();
      if (shared_.tile.has_ended) return;
      if (kIsPlain || tile_.is_first) start_tile();
      run_blocks();
      if (kIsPlain || tile_.is_last) store();
      __syncthreads();
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kWgTiles = Config::kWgTiles, kKeys = Config::kBlockN;
  static constexpr int kShares = Config::kIsWide ? 1 : kWarpgroupWarps;
  static constexpr int kOwnKeys = kKeys / kShares, kOwnColumns = Config::kValueSize / kShares;
  static constexpr bool kIsPlain = !Config::may_have(kRowTable);
  using Probs = PackedFragment<Element, kKeys>;
  using Softmax =
      ScaledSoftmax<Config, std::conditional_t<Config::kHasSharedCells, SharedFloat, float>>;
  using FastPath = typename Softmax::FastPath;

  FMHA_DEVICE int first_row() const { return Config::kIsWide ? warp_ * kWarpRows : 0; }
  FMHA_DEVICE int share() const { return Config::kIsWide ? 0 : warp_; }

  FMHA_DEVICE const TileRow* rows_of(int wg_tile) const {
    return shared_.tile.rows + wg_tile * Config::kWgTileRows + first_row();
  }

  FMHA_DEVICE typename Softmax::Place place(int wg_tile, int block) const {
    return {{problem_, tile_, rows_of(wg_tile)}, block, tile_.interior[wg_tile]};
  }

  FMHA_DEVICE void start_tile() {
    load_queries(problem_, tile_, shared_);
#pragma unroll
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      out_[wg_tile] = {};
      softmaxes_[wg_tile].start_tile(place(wg_tile, 0));
    }
  }

  FMHA_DEVICE FastPath find_fast_path() const {
    FastPath fast_path = Softmax::fast_path(place(0, 0));
    fast_path.blocks = fast_path.blocks.within(tile_.interior[kWgTiles - 1]);
    return fast_path;
  }

  FMHA_DEVICE void run_blocks() {
    BlockLoader<Config> loader(problem_, tile_, shared_);
    const FastPath kept = find_fast_path();
#pragma unroll 1
    for (int block = tile_.blocks.count - 1; block >= 0; --block) {
      if constexpr (Config::kIsWide) {
        run_wide_block(loader, kept, block);
      } else {
        run_narrow_block(loader, kept, block);
      }
    }
  }

  // After a failed attempt S is recomputed, so that P can take its registers. Both branches do
  // that. Each is the form in which ptxas fits its head sizes without a spill.
  FMHA_DEVICE void run_wide_block(BlockLoader<Config>& loader, const FastPath& kept, int block) {
    Probs probs[kWgTiles];
    const auto& keys = loader.keys_of(block);
    const FastPath fast_path = kept_or_found(kept);
    bool may_try = Softmax::may_try(softmaxes_, fast_path.blocks.contains(block));
    if constexpr (Config::kHeadSize == 64) {
      Fragment<kKeys> scores[kWgTiles];
      const auto attempt = [&] {
        compute_qk(scores, keys);
        return try_fast_path(fast_path, block, scores, probs);
      };
      if (!may_try || !attempt()) {
        compute_qk(scores, keys);
        online_softmax(block, scores, probs);
      }
    } else {
#pragma unroll 1
      for (;; may_try = false) {
        Fragment<kKeys> scores[kWgTiles];
        compute_qk(scores, keys);
        if (!any_lane(may_try)) {
          online_softmax(block, scores, probs);
          break;
        }
        if (try_fast_path(fast_path, block, scores, probs)) break;
      }
    }
    accumulate_pv(probs, loader.values_of(block));
  }

  // Repeating the softmax of so few rows costs less than agreeing on the row max.
  FMHA_DEVICE void run_narrow_block(BlockLoader<Config>& loader, const FastPath& fast_path,
                                    int block) {
    Fragment<kOwnKeys> own[1];
    compute_qk(own, loader.keys_of(block));
    put(own[0]);
    auto& values = loader.values_of(block);
    Fragment<kKeys> scores[] = {take()};
    Probs probs[1];
    if (!Softmax::may_try(softmaxes_, fast_path.blocks.contains(block)) ||
        !try_fast_path(fast_path, block, scores, probs)) {
      online_softmax(block, scores, probs);
    }
    accumulate_pv(probs, values);
  }

  template <class Block>
  FMHA_DEVICE void accumulate_pv(Probs (&probs)[kWgTiles], Block& values) {
    if constexpr (!kIsPlain) {
      if (__builtin_expect(Config::is_retry(problem_.options), false)) {
        Config::with_stored_type(problem_.value_type, [&](auto tag) {
          if (warp_ < kKeys / kWarpSize)
            shared_.tile.cleared_values.template clear<typename decltype(tag)::Type>(values, warp_);
        });
        __syncthreads();
#pragma unroll
        for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile)
          shared_.tile.cleared_values.spoil(probs[wg_tile], out_[wg_tile]);
      }
    }
    Config::with_stored_type(problem_.value_type, [&](auto tag) {
      gemm_mn_major<typename decltype(tag)::Type, true>(out_, probs, values, share() * kOwnColumns);
    });
  }

  // The widest O leaves no registers to keep the `FastPath` beside options, or beside two wg_tiles'
  // residuals.
  FMHA_DEVICE FastPath kept_or_found(const FastPath& kept) const {
    constexpr int kTightColumns = 256;  // They take 128 registers.
    constexpr bool kIsTight =
        kWgTiles * kOwnColumns >= kTightColumns && (!kIsPlain || Config::kHasSharedCells);
    return kIsTight ? find_fast_path() : kept;
  }

  FMHA_DEVICE void compute_qk(Fragment<kOwnKeys> (&scores)[kWgTiles],
                              const typename Config::KeyBlock& keys) const {
#pragma unroll
    for (auto& fragment : scores) fragment = {};
    const auto queries = left_rows(shared_.queries, first_row());
    if constexpr (kWgTiles > 1) {
      return gemm_k_major_shallow<Element, Config::kHeadSize>(scores, queries, keys);
    }
    Config::with_stored_type(problem_.key_type, [&](auto tag) {
      gemm_k_major<Element, typename decltype(tag)::Type, Config::kHeadSize>(scores, queries, keys,
                                                                             share() * kOwnKeys);
    });
  }

  FMHA_DEVICE void put(const Fragment<kOwnKeys>& own) {
#pragma unroll
    for (int group = 0; group < kOwnKeys / 8; ++group) {
      const float* const four = own.values + 4 * group;
      shared_.scores[share() * kOwnKeys / 8 + group][lane_index()] = {four[0], four[1], four[2],
                                                                      four[3]};
    }
  }

  FMHA_DEVICE Fragment<kKeys> take() const {
    Fragment<kKeys> all;
#pragma unroll
    for (int group = 0; group < kKeys / 8; ++group) {
      const float4 four = shared_.scores[group][lane_index()];
      float* const values = all.values + 4 * group;
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
    return all;
  }

  FMHA_DEVICE bool try_fast_path(const FastPath& fast_path, int block,
                                 Fragment<kKeys> (&scores)[kWgTiles], Probs (&probs)[kWgTiles]) {
    return Softmax::try_fast_path(softmaxes_, fast_path.factor_at(problem_, block), scores, probs);
  }

  FMHA_DEVICE void online_softmax(int block, Fragment<kKeys> (&scores)[kWgTiles],
                                  Probs (&probs)[kWgTiles]) {
#pragma unroll
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      softmaxes_[wg_tile].find_logits(place(wg_tile, block), scores[wg_tile]);
      softmaxes_[wg_tile].online_softmax(place(wg_tile, block), scores[wg_tile], out_[wg_tile],
                                         probs[wg_tile]);
    }
  }

  FMHA_DEVICE void store() {
#pragma unroll
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      if constexpr (Config::kKeyBytes == 1) restore_columns(out_[wg_tile]);
      store_output<Config>(problem_, tile_, rows_of(wg_tile),
                           softmaxes_[wg_tile].summarize(problem_, tile_), out_[wg_tile],
                           share() * kOwnColumns);
    }
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const typename Config::Tile& tile_;
  const int warp_;
  Fragment<kOwnColumns> out_[kWgTiles] = {};
  Softmax softmaxes_[kWgTiles] = {};
};

}  // namespace fmha::sm80_forward
