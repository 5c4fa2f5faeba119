// The mainloop of the portable forward kernel: one CTA's way through its tiles.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/plan_reader.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sm80/forward/loads.cuh"

namespace fmha::portable_forward {

template <class Config>
class Worker {
 public:
  FMHA_DEVICE Worker(const Parameters& parameters, SharedMemory<Config>& shared)
      : problem_(parameters.problem),
        schedule_(parameters.schedule),
        tiles_taken_(parameters.tiles_taken),
        shared_(shared),
        tile_(shared.stretches.latest()),
        warp_(warp_index()) {
    if constexpr (Config::kHasSharedCells) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        weighers_[slab].use_cells({shared.cells[slab][0]}, {shared.cells[slab][1]});
    }
  }

  FMHA_DEVICE void run() {
    for (bool is_first = true;; is_first = false) {
      if (warp_index() == 0) find_stretch(is_first);
      __syncthreads();
      if (shared_.has_ended) return;
      if (kIsPlain || tile_.is_first) start_tile();
      run_blocks();
      if (kIsPlain || tile_.is_last) store();
      __syncthreads();
    }
  }

 private:
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  static constexpr int kSlabs = Config::kSlabs, kKeys = Config::kBlockKeys;
  static constexpr int kShares = Config::kIsWide ? 1 : kWarpgroupWarps;
  static constexpr int kOwnKeys = kKeys / kShares, kOwnColumns = Config::kValueSize / kShares;
  static constexpr bool kIsPlain = Config::kOptions == Scores::kPlain;
  using Weights = PackedFragment<Element, kKeys>;
  using OwnWeigher =
      Weigher<Config, std::conditional_t<Config::kHasSharedCells, SharedFloat, float>>;
  using Shortcut = typename OwnWeigher::Shortcut;

  // A whole warp.
  FMHA_DEVICE void find_stretch(bool is_first) {
    auto& stretches = shared_.stretches;
    if (is_first || any_lane(tile_.is_last)) {
      const PlanEntry* const entries = schedule_.scratch.entries;
      const int index = is_first ? blockIdx.x : claim_tile(tiles_taken_);
      const int entry = find_entry(entries, is_first ? 0 : shared_.entry, index);
      const bool exists = any_lane(entries[entry].pieces > 0);
      if (lane_index() == 0) shared_.entry = entry, shared_.has_ended = !exists;
      if (!exists) return;
      if (kIsPlain || !problem_.options.rows) {
        stretches.take_whole(index, entries[entry], problem_, schedule_);
      } else {
        stretches.start(index, entries[entry], problem_, schedule_);
      }
      if (lane_index() == 0) find_sources(problem_, tile_, shared_);
    } else {
      stretches.mark_as_begun();
    }
    if constexpr (!kIsPlain) stretches.next(problem_, schedule_);
  }

  FMHA_DEVICE int first_row() const { return Config::kIsWide ? warp_ * kWarpRows : 0; }
  FMHA_DEVICE int share() const { return Config::kIsWide ? 0 : warp_; }

  FMHA_DEVICE const TileRow* rows_of(int slab) const {
    return shared_.rows + slab * Config::kSlabRows + first_row();
  }

  FMHA_DEVICE typename OwnWeigher::Place place(int slab, int block) const {
    return {{problem_, tile_, rows_of(slab)}, block, tile_.interior[slab]};
  }

  FMHA_DEVICE void start_tile() {
    load_queries(problem_, tile_, shared_);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      out_[slab] = {};
      weighers_[slab].start_tile(place(slab, 0));
    }
  }

  FMHA_DEVICE Shortcut find_shortcut() const {
    Shortcut shortcut = OwnWeigher::shortcut(place(0, 0));
    shortcut.blocks = shortcut.blocks.within(tile_.interior[kSlabs - 1]);
    return shortcut;
  }

  FMHA_DEVICE void run_blocks() {
    BlockLoader<Config> loader(problem_, tile_, shared_);
    const Shortcut kept = find_shortcut();
#pragma unroll 1
    for (int block = tile_.blocks.count - 1; block >= 0; --block) {
      if constexpr (Config::kIsWide) {
        run_wide_block(loader, kept, block);
      } else {
        run_narrow_block(loader, kept, block);
      }
    }
  }

  // After a failed attempt the products are made again, so the weights can take their registers.
  // Both branches do that. Each is the form in which ptxas fits its head sizes without a spill.
  FMHA_DEVICE void run_wide_block(BlockLoader<Config>& loader, const Shortcut& kept, int block) {
    Weights weights[kSlabs];
    const auto& keys = loader.keys_of(block);
    const Shortcut shortcut = kept_or_found(kept);
    bool may_try = OwnWeigher::may_try(weighers_, shortcut.blocks.contains(block));
    if constexpr (Config::kHeadSize == 64) {
      Fragment<kKeys> products[kSlabs];
      if (may_try) multiply_keys(products, keys);
      if (!may_try || !try_quickly(shortcut, block, products, weights)) {
        multiply_keys(products, keys);
        weigh(block, products, weights);
      }
    } else {
#pragma unroll 1
      for (;; may_try = false) {
        Fragment<kKeys> products[kSlabs];
        multiply_keys(products, keys);
        if (!any_lane(may_try)) {
          weigh(block, products, weights);
          break;
        }
        if (try_quickly(shortcut, block, products, weights)) break;
      }
    }
    add_values(weights, loader.values_of(block));
  }

  // Repeating the softmax of so few rows costs less than agreeing on its peaks.
  FMHA_DEVICE void run_narrow_block(BlockLoader<Config>& loader, const Shortcut& shortcut,
                                    int block) {
    Fragment<kOwnKeys> own[1];
    multiply_keys(own, loader.keys_of(block));
    put(own[0]);
    auto& values = loader.values_of(block);
    Fragment<kKeys> products[] = {take()};
    Weights weights[1];
    if (!OwnWeigher::may_try(weighers_, shortcut.blocks.contains(block)) ||
        !try_quickly(shortcut, block, products, weights)) {
      weigh(block, products, weights);
    }
    add_values(weights, values);
  }

  template <class Block>
  FMHA_DEVICE void add_values(Weights (&weights)[kSlabs], Block& values) {
    if constexpr (!kIsPlain) {
      if (__builtin_expect(problem_.options.retry.is_running, false)) {
        if (warp_ < kKeys / kWarpThreads)
          shared_.cleared_values.template clear<Stored>(values, warp_);
        __syncthreads();
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          shared_.cleared_values.spoil(weights[slab], out_[slab]);
      }
    }
    add_products_across<Stored, true>(out_, weights, values, share() * kOwnColumns);
  }

  // The widest output leaves no registers to keep it beside options, or two slabs' residuals.
  FMHA_DEVICE Shortcut kept_or_found(const Shortcut& kept) const {
    constexpr bool kIsTight =
        kSlabs * kOwnColumns == kMaxHeadSize && (!kIsPlain || Config::kHasSharedCells);
    return kIsTight ? find_shortcut() : kept;
  }

  FMHA_DEVICE void multiply_keys(Fragment<kOwnKeys> (&products)[kSlabs],
                                 const typename Config::KeyBlock& keys) const {
#pragma unroll
    for (auto& slab : products) slab = {};
    const auto queries = left_rows(shared_.queries, first_row());
    if constexpr (kSlabs > 1) {
      return add_shallow_products_along<Element, Config::kHeadSize>(products, queries, keys);
    }
    if constexpr (Config::kKeyBytes == 1 && !Config::kIsLatent) {
      if (problem_.key_type == DataType::kInt8) {
        return add_products_along<Element, Int8, Config::kHeadSize>(products, queries, keys,
                                                                    share() * kOwnKeys);
      }
    }
    add_products_along<Element, Stored, Config::kHeadSize>(products, queries, keys,
                                                           share() * kOwnKeys);
  }

  FMHA_DEVICE void put(const Fragment<kOwnKeys>& own) {
#pragma unroll
    for (int group = 0; group < kOwnKeys / 8; ++group) {
      const float* const four = own.values + 4 * group;
      shared_.products[share() * kOwnKeys / 8 + group][lane_index()] = {four[0], four[1], four[2],
                                                                        four[3]};
    }
  }

  FMHA_DEVICE Fragment<kKeys> take() const {
    Fragment<kKeys> all;
#pragma unroll
    for (int group = 0; group < kKeys / 8; ++group) {
      const float4 four = shared_.products[group][lane_index()];
      float* const values = all.values + 4 * group;
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
    return all;
  }

  FMHA_DEVICE bool try_quickly(const Shortcut& shortcut, int block,
                               Fragment<kKeys> (&products)[kSlabs], Weights (&weights)[kSlabs]) {
    return OwnWeigher::try_quickly(weighers_, shortcut.factor_at(problem_, block), products,
                                   weights);
  }

  FMHA_DEVICE void weigh(int block, Fragment<kKeys> (&products)[kSlabs],
                         Weights (&weights)[kSlabs]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weighers_[slab].find_logits(place(slab, block), products[slab]);
      weighers_[slab].weigh(place(slab, block), products[slab], out_[slab], weights[slab]);
    }
  }

  FMHA_DEVICE void store() {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (Config::kKeyBytes == 1) restore_columns(out_[slab]);
      store_results<Element, OwnWeigher::kResults, Config::kOptions>(
          problem_, tile_, rows_of(slab), weighers_[slab].summarize(problem_, tile_), out_[slab],
          share() * kOwnColumns);
    }
  }

  const ForwardProblem& problem_;
  const PlannedSchedule& schedule_;
  int* const& tiles_taken_;
  SharedMemory<Config>& shared_;
  const typename Config::Tile& tile_;
  const int warp_;
  Fragment<kOwnColumns> out_[kSlabs] = {};
  OwnWeigher weighers_[kSlabs] = {};
};

}  // namespace fmha::portable_forward
