// The shared memory of latent_forward.cu, and the warps that fill it.
#pragma once

#include "arch/gather.cuh"
#include "kernels/common/tile/forward/handover.cuh"
#include "kernels/sparse/logits.cuh"
#include "kernels/sparse/row_gather.cuh"

namespace fmha::sparse {

inline constexpr int kFrontColumns = 320, kBackColumns = kLatentColumns - kFrontColumns;

template <bool kWidens>
struct StagedBytes {};

// An 8-bit block lands here while the one before it is widened.
template <>
struct StagedBytes<true> {
  RowGather<kWarpSize, 1>::Bytes<kFrontColumns> front_bytes[2];
  RowGather<kWarpSize, 1>::Bytes<kBackColumns> back_bytes[2];
};

template <class Element, LatentPass kPass>
struct LatentStorage : StagedBytes<kPass == LatentPass::k8BitCache> {
  static constexpr bool kWidens = kPass == LatentPass::k8BitCache;
  static constexpr int kFrontStages = kWidens ? 2 : 3, kBackStages = 2;

  SmemTile<kLatentKeys, kFrontColumns> fronts[kFrontStages];  // Q's passes through here too.
  SmemTile<kLatentKeys, kBackColumns> backs[kBackStages], query;
  Handover<Element, kLatentKeys> handover;
  alignas(8) float scales[kBackStages][kLatentKeys];
  Logits logits[kWarpgroupWarps];  // The leader has no registers for them.
  Pipeline<kFrontStages> front_pipeline;
  Pipeline<kBackStages> back_pipeline;
  Pipeline<1> query_pipeline;

  FMHA_DEVICE void initialize() {
    constexpr int kLoaders = 2 * kWarpSize;
    front_pipeline.initialize(kWarpgroupWarps, kLoaders);
    back_pipeline.initialize(kWarpgroupWarps, kLoaders);
    query_pipeline.initialize(kWarpgroupWarps, kLoaders);
    handover.initialize();
  }
};

// The tile's part of its resolved list. An empty one takes a block too, with every key masked.
FMHA_DEVICE Range keys_of(const ForwardParams& params, const SparseTile& tile) {
  return params.scheduler.share_of<kLatentKeys>(params.resolved.headers[tile.list].count,
                                                tile.split);
}

// A warp gathers the front or the back of 32 keys of each block.
template <class Element, LatentPass kPass, bool kIsFront>
class LatentProducer {
 public:
  using Shared = LatentStorage<Element, kPass>;

  FMHA_DEVICE LatentProducer(const ForwardParams& params, Shared& shared, int warp)
      : params_(params),
        attention_(params.problem.attention),
        shared_(shared),
        first_row_(warp % 2 * kWarpSize) {}

  FMHA_DEVICE void run() {
    for (int index = blockIdx.x; index < params_.scheduler.count(); index += gridDim.x)
      run_tile(index);
    wait_for_gathers();
  }

 private:
  using Gather = RowGather<kWarpSize, Shared::kWidens ? 1 : 2>;
  static constexpr int kFirstColumn = kIsFront ? 0 : kFrontColumns;

  template <class Front, class Back>
  static FMHA_DEVICE auto& own(Front& front, Back& back) {
    if constexpr (kIsFront) {
      return front;
    } else {
      return back;
    }
  }

  FMHA_DEVICE Barrier& acquire() {
    return own(shared_.front_pipeline, shared_.back_pipeline).acquire(state_);
  }
  FMHA_DEVICE auto& stage() { return own(shared_.fronts, shared_.backs)[state_.stage()]; }
  FMHA_DEVICE auto& bytes() {
    return own(shared_.front_bytes, shared_.back_bytes)[first_row_ / kWarpSize];
  }

  FMHA_DEVICE void run_tile(int index) {
    const SparseTile tile = params_.scheduler.tile_at(index);
    const Range keys = keys_of(params_, tile);
    const int key = first_row_ + lane();
    const int* list = params_.resolved.rows_of(tile.list) + keys.begin + key;
    int left = keys.end - keys.begin;
    int row = key < left ? *list : -1;
    if (kIsFront) load_query(index);
    const StoredRows stored =
        StoredRows::of(attention_, attention_.key_batch, tile.element, tile.key_head);
    const Gather gather(attention_.key, attention_.head_size, stored, kFirstColumn);
    if constexpr (Shared::kWidens) gather.stage(bytes(), row);
#pragma unroll 1
    for (bool is_first = true; is_first || left > 0; is_first = false) {
      left -= kLatentKeys, list += kLatentKeys;
      const int next = key < left ? *list : -1;
      if constexpr (Shared::kWidens) {
        const BlockScales& scales = attention_.key_scales;
        const bool has_scale = !kIsFront && scales.is_by_row && row >= 0;
        const float scale = has_scale ? scales.values[int(stored.first) + row] : 0.f;
        Barrier& full = acquire();
        gather.template unstage<Element>(attention_.key_type, bytes(), stage(), first_row_,
                                         left > 0, next);
        if (!kIsFront) shared_.scales[state_.stage()][key] = scale;
        fence_proxy_async();
        full.arrive();
      } else {
        Barrier& full = acquire();
        gather.copy(stage(), first_row_, row);
        arrive_after_gathers(full);
      }
      state_.advance();
      row = next;
      // Q's buffer comes free later than that of the first block.
      if (!kIsFront && is_first) load_query(opaque(index));
    }
  }

  FMHA_DEVICE void load_query(int index) {
    Barrier& full = kIsFront ? acquire() : shared_.query_pipeline.acquire(query_state_);
    gather_heads<kWarpSize>(own(stage(), shared_.query), first_row_, attention_.query,
                            attention_.head_size, attention_, params_.scheduler.tile_at(index),
                            kFirstColumn);
    arrive_after_gathers(full);
    own(state_, query_state_).advance();
  }

  const ForwardParams& params_;
  const ForwardProblem& attention_;
  Shared& shared_;
  const int first_row_;
  PipelineState<kIsFront ? Shared::kFrontStages : Shared::kBackStages> state_;
  PipelineState<1> query_state_;
};

}  // namespace fmha::sparse
