// The backward epilogue: writes a warp's rows of dK and dV.
#pragma once

#include "arch/atomics.cuh"
#include "core/dispatch/features.h"
#include "core/problem/dkv_partials.h"
#include "core/scheduler/backward_tile_scheduler.h"
#include "kernels/common/tile/store.cuh"

namespace fmha {

// With `kMaySum`, it takes `Splits::are_summed`.
template <class Config, bool kMaySum = false>
struct DkvEpilogue {
  const BackwardProblem& problem;
  const BackwardTile& tile;
  int first_key;  // The warp's, within the tile.

  template <int kColumns>
  FMHA_DEVICE void store_dk(Fragment<kColumns>& acc, int first_column = 0) const {
    store(acc, &DkvArrays::keys, problem.forward.head_size, first_column,
          has_head_scales() ? head_scales().dk : tile.scale);
  }

  template <int kColumns>
  FMHA_DEVICE void store_dv(Fragment<kColumns>& acc, int first_column = 0) const {
    const float factor = Config::may_have(kDropout) ? problem.forward.options.dropout.factor : 1.f;
    store(acc, &DkvArrays::values, problem.forward.value_size, first_column,
          has_head_scales() ? head_scales().dv * factor : factor);
  }

  // Calls `store`, for the gradients that `role` has, after the head split before has added them.
  template <class Store>
  FMHA_DEVICE void in_split_order(Role role, Store store) const {
    const auto key = [&] { return tile.first_key + int(opaque(first_key)); };
    const bool is_ordered = any_lane(are_summed() && key() < problem.forward.keys);
    const auto semaphore = [&] {
      return DkvPartials{problem}.semaphore_of(tile.batch, key(), tile.key_head, role);
    };
    if (is_ordered) semaphore_wait_as_warp(semaphore(), tile.part);
    store();
    if (is_ordered) semaphore_arrive_warp(semaphore());
  }

 private:
  FMHA_DEVICE bool are_summed() const { return kMaySum && problem.splits.are_summed; }

  FMHA_DEVICE bool has_head_scales() const {
    return std::is_same_v<typename Config::Element, Float16> && !Config::always_has(kFloat32) &&
           problem.forward.head_scales;
  }
  FMHA_DEVICE const HeadScales& head_scales() const {
    return problem.forward.head_scales_of(tile.batch, tile.key_head);
  }

  template <int kColumns>
  static FMHA_DEVICE void add_row(float* sums, int columns, Fragment<kColumns>& acc, int row) {
#pragma unroll
    for (int pair = 0; pair < kColumns / 8; ++pair) {
      red_add2_if(pair * 8 < columns, sums + pair * 8 + quad_lane() * 2,
                  {acc.at(row, 2 * pair), acc.at(row, 2 * pair + 1)});
    }
  }

  template <int kColumns>
  FMHA_DEVICE void store(Fragment<kColumns>& acc, void* DkvArrays::* array, int size,
                         int first_column, float factor) const {
    const int keys = problem.forward.keys;
    const Range live = tile.visibility.live_keys().from(tile.first_key);
    const auto key_of = [&](int row) { return first_key + row_in_warp(row); };
    acc.scale_rows({factor, factor});
    // Dead keys get exact zeros even beside NaN in live queries.
    acc.clear_rows({!live.contains(key_of(0)), !live.contains(key_of(1))});
    const bool is_partial = any_lane(tile.part != BackwardTile::kWhole);
    const bool adds = are_summed() && any_lane(tile.part > 0);
    const DkvArrays results = is_partial ? DkvPartials{problem}.arrays() : problem.dkv;
    // Widened once for both branches, these would hold registers through the mainloop.
    const int64_t first_row =
        is_partial ? DkvPartials{problem}.row_of(opaque(tile.batch), opaque(tile.first_key),
                                                 opaque(tile.key_head), tile.part)
                   : problem.dkv_row(tile.batch, tile.first_key, tile.key_head);
    const int key_rows = is_partial ? problem.splits.partials() : problem.forward.key_heads;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int key = tile.first_key + key_of(row);
      const int64_t first = (first_row + key_of(row) * key_rows) * size + first_column;
      const int columns = key < keys ? size - first_column : 0;
      if (adds) {
        if constexpr (kMaySum)
          add_row(static_cast<float*>(results.*array) + first, columns, acc, row);
      } else {
        store_row<typename Config::Element>(results.type, results.*array, first, columns, acc, row);
      }
    }
  }
};

}  // namespace fmha
