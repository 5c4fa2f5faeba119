// The backward epilogue: writes a warp's rows of dK and dV.
#pragma once

#include "core/dispatch/features.h"
#include "core/scheduler/backward_tile_scheduler.h"
#include "kernels/common/tile/store.cuh"

namespace fmha {

template <class Config>
struct DkvEpilogue {
  const BackwardProblem& problem;
  const BackwardTileScheduler& scheduler;
  const BackwardTile& tile;
  int first_key;  // The warp's, within the tile.

  template <int kColumns>
  FMHA_DEVICE void store_dk(Fragment<kColumns>& acc, int first_column = 0) const {
    store(acc, scheduler.results.keys, problem.forward.head_size, first_column,
          has_head_scales() ? head_scales().dk : tile.scale);
  }

  template <int kColumns>
  FMHA_DEVICE void store_dv(Fragment<kColumns>& acc, int first_column = 0) const {
    const float factor = Config::may_have(kDropout) ? problem.forward.options.dropout.factor : 1.f;
    store(acc, scheduler.results.values, problem.forward.value_size, first_column,
          has_head_scales() ? head_scales().dv * factor : factor);
  }

 private:
  FMHA_DEVICE bool has_head_scales() const {
    return std::is_same_v<typename Config::Element, Float16> && !Config::always_has(kFloat32) &&
           problem.forward.head_scales;
  }
  FMHA_DEVICE const HeadScales& head_scales() const {
    return problem.forward.head_scales_of(tile.batch, tile.key_head);
  }

  template <int kColumns>
  FMHA_DEVICE void store(Fragment<kColumns>& acc, void* array, int size, int first_column,
                         float factor) const {
    const int keys = problem.forward.keys;
    const Range live = tile.visibility.live_keys().from(tile.first_key);
    const auto key_of = [&](int row) { return first_key + row_in_warp(row); };
    acc.scale_rows({factor, factor});
    // Dead keys get exact zeros even beside NaN in live queries.
    acc.clear_rows({!live.contains(key_of(0)), !live.contains(key_of(1))});
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int key = tile.first_key + key_of(row);
      const int64_t index = (int64_t{tile.batch} * keys + key) * scheduler.batch_columns.value();
      store_row<typename Config::Element>(scheduler.results.type, array,
                                          (index + tile.column) * size + first_column,
                                          key < keys ? size - first_column : 0, acc, row);
    }
  }
};

}  // namespace fmha
