// The mainloop of the streamed forward kernel, for rows too long for shared memory to keep Q: head
// sizes over 256, TF32, and forward mode. Where registers cannot hold O, tiles make a slice each.
#pragma once

#include "kernels/common/tile/forward/tangent_softmax.cuh"
#include "kernels/sm80/forward/strip_loader.cuh"
#include "kernels/sm80/forward/tile_scheduler.cuh"

namespace fmha::sm80_forward {

template <class Config>
class StreamedMainloop {
 public:
  FMHA_DEVICE StreamedMainloop(const Params& params, SharedStorage<Config>& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        tile_(shared.tile.block_runs.latest()) {}

  FMHA_DEVICE void run() {
    for (bool is_first = true;; is_first = false) {
      if (warp_index() == 0) {
        find_block_run(params_, shared_.tile, is_first,
                       [&] { Loader::find_sources(problem_, shared_); });
      }
      __syncthreads();
      if (shared_.tile.has_ended) return;
      if (!any_lane(problem_.is_done(tile_.place.batch, tile_.place.key_head))) {
        if (tile_.is_first) out_ = {}, softmax_.start_tile(place(0));
        Loader loader(problem_, shared_);
#pragma unroll 1
        for (int block = tile_.blocks.count - 1; block >= 0; --block) run_block(loader, block);
        if (tile_.is_last) store();
      }
      __syncthreads();
    }
  }

 private:
  using Loader = StripLoader<Config>;
  using Operand = typename Config::Prob;
  static constexpr bool kHasTangents = Config::kHasTangents;
  template <class Part>
  using MaybeDual = std::conditional_t<kHasTangents, Dual<Part>, Part>;
  using Scores = MaybeDual<Fragment<Config::kBlockN>>;
  using Probs = MaybeDual<PackedFragment<Operand, Config::kBlockN>>;
  using Softmax = std::conditional_t<kHasTangents, TangentSoftmax<Config>, ScaledSoftmax<Config>>;

  static FMHA_DEVICE int first_row() { return opaque(threadIdx.x) / kWarpSize * kWarpRows; }

  FMHA_DEVICE typename Softmax::Place place(int block) const {
    return {{problem_, tile_, shared_.tile.rows + first_row()}, block, tile_.interior[0]};
  }

  FMHA_DEVICE void run_block(Loader& loader, int block) {
    Scores scores = {};
#pragma unroll 1
    for (int first = 0; first < loader.depth_strips(); first += Loader::kDepthStrips) {
      loader.advance();
#pragma unroll 1
      for (int strip = 0; strip < min(Loader::kDepthStrips, loader.depth_strips() - first); ++strip)
        add_qk(scores, loader, strip);
    }

    Probs probs;
    if constexpr (kHasTangents) {
      softmax_.run(place(block), scores, out_, probs);
    } else {
      softmax_.find_logits(place(block), scores);
      softmax_.online_softmax(place(block), scores, out_, probs);
    }

#pragma unroll
    for (int strip = 0; strip < Loader::kSliceStrips; ++strip) {
      if (!any_lane(strip < loader.value_strips())) break;
      if (strip % Loader::kValueStrips == 0) {
        loader.advance();
        if (__builtin_expect(Config::is_retry(problem_.options), false))
          confine_nan(loader, min(Loader::kValueStrips, loader.value_strips() - strip), probs);
      }
      add_pv(probs, loader, strip);
    }
  }

  FMHA_DEVICE void add_qk(Scores& scores, const Loader& loader, int strip) const {
    const auto add = [&](auto& acc, int of_query, int of_key) {
      add_strip_product<Operand>(acc, loader.query(strip, of_query), first_row(),
                                 loader.key(strip, of_key));
    };
    if constexpr (kHasTangents) {
      add(scores.primal, 0, 0);
#pragma unroll 1  // Or their operands' loads would spill.
      for (int matrix = 0; matrix < 2; ++matrix) add(scores.tangent, matrix, 1 - matrix);
    } else {
      add(scores, 0, 0);
    }
  }

  FMHA_DEVICE void add_pv(const Probs& probs, const Loader& loader, int strip) {
    const auto values = [&](int matrix) -> Strip& {
      return loader.value(strip % Loader::kValueStrips, matrix);
    };
    if constexpr (kHasTangents) {
      add_to_strip(out_.primal, strip, probs.primal, values(0));
      add_to_strip(out_.tangent, strip, probs.tangent, values(0));
      add_to_strip(out_.tangent, strip, probs.primal, values(1));
    } else {
      add_to_strip(out_, strip, probs, values(0));
    }
  }

  FMHA_DEVICE void confine_nan(const Loader& loader, int strips, Probs& probs) {
    auto& cleared = shared_.tile.cleared_values;
#pragma unroll 1
    for (int index = 0; index < strips * Loader::kMatrices; ++index) {
      Strip& values = loader.value(index / Loader::kMatrices, index % Loader::kMatrices);
      if (const int warp = warp_index(); warp < cleared.kWords)
        cleared.template clear<Operand>(values, warp);
      __syncthreads();
      if constexpr (kHasTangents) {
        cleared.spoil(probs.primal, out_.tangent);
      } else {
        cleared.spoil(probs, out_);
      }
      __syncthreads();
    }
  }

  FMHA_DEVICE void store() {
    const int first_column = shared_.tile.slice * Config::kSliceColumns;
    if constexpr (kHasTangents) {
      restore_tf32_columns<Operand>(out_.primal), restore_tf32_columns<Operand>(out_.tangent);
      softmax_.store(place(0), out_, first_column);
    } else {
      restore_tf32_columns<Operand>(out_);
      store_output<Config>(problem_, tile_, place(0).of_warp, softmax_.summarize(problem_, tile_),
                           out_, first_column);
    }
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const typename Config::Tile& tile_;
  MaybeDual<Fragment<Config::kSliceColumns>> out_ = {};
  Softmax softmax_ = {};
};

}  // namespace fmha::sm80_forward
