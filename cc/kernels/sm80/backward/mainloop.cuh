// The mainloop of the portable backward kernel: one CTA's way through its tiles.
#pragma once

#include "kernels/common/tile/backward/block_runs.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/common/tile/backward/softmax.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sm80/backward/alibi_gradient.cuh"
#include "kernels/sm80/backward/pipeline.cuh"

namespace fmha::portable_backward {

template <class Config>
class Worker {
 public:
  FMHA_DEVICE Worker(const Parameters& parameters, SharedMemory<Config>& shared)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared) {}

  FMHA_DEVICE void run() {
    for (uint32_t count = 0;; count = shared_.stretches_begun) {
      Tile& tile = shared_.tiles[Config::kHasStretches ? count % 2 : 0];
      if constexpr (Config::kHasStretches) {
        if (warp_index() == 0)
          find_next_stretch<kWarpgroupWarps>(problem_, parameters_.schedule, shared_.tiles, count);
      } else if (threadIdx.x == 0) {
        tile.become(atomicAdd(problem_.scratch.tiles_taken, 1), problem_, parameters_.schedule,
                    Config::kBlockQueries, Config::kTileKeys);
      }
      if (threadIdx.x == 0 && tile.exists()) shared_.sources = sources_of(problem_, tile);
      __syncthreads();
      if (!tile.exists()) return;
      if (threadIdx.x == 0) shared_.stretches_begun = count + 1;
      if (tile.starts_its_keys()) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          key_gradient_[strip][0] = {}, value_gradient_[strip][0] = {};
      }
      if (!tile.blocks.empty()) run_steps(tile);
      if (tile.ends_its_keys()) store(tile);
      __syncthreads();
    }
  }

 private:
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  using Square = Fragment<kChunkSide>;
  using PackedSquare = PackedFragment<Element, kChunkSide>;
  static constexpr int kStrips = Config::kStrips, kStripColumns = Config::kStripColumns;
  static constexpr int kStripPanels = Config::Strip::kCount, kSumColumns = Config::kSumColumns;

  // The warp's. It is worked out where it is needed, which spares a register.
  static FMHA_DEVICE int first_row() { return anew(threadIdx.x) / kWarpThreads * kWarpRows; }

  // What `Pairs` needs to know.
  struct Step {
    SharedMemory<Config>& shared;
    const Stream<Config>& stream;

    FMHA_DEVICE int first_key_of_warp() const { return first_row(); }
    FMHA_DEVICE const BandStatistics* statistics() const { return stream.statistics(); }
    FMHA_DEVICE void wait_for_score_buffer() const {}
    FMHA_DEVICE auto& score_buffer() const { return shared.score_gradients; }
  };

  FMHA_DEVICE void run_steps(const Tile& tile) {
    if (tile.starts_its_keys()) load_keys_and_values(problem_.forward, tile, shared_);
    Stream<Config> stream(parameters_, tile, shared_);
    if (tile.starts_its_keys() && problem_.confines_nan()) {
      wait_for_groups<0>();
      __syncthreads();
      saturate_rows<Element>(shared_.keys, first_row());
      if constexpr (Config::kReadsValues) saturate_rows<Element>(shared_.values, first_row());
    }
#pragma unroll 1
    do {
      run_step(tile, stream);
    } while (stream.has_another_step());
  }

  FMHA_DEVICE void run_step(const Tile& tile, Stream<Config>& stream) {
    Step step = {shared_, stream};

    Square scores[1] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      add_products_along<Element, Element, kStripColumns>(
          scores, left_rows(shared_.keys, first_row(), strip * kStripPanels), stream.take(strip));
    }
    if constexpr (!Config::kKeepsValues) __syncwarp();  // Or ptxas reads this early, and spills.
    const BackwardStep place = stream.step();
    VisibleKeys<Config::kBands> visible;
    Pairs<Config, Step> pairs(problem_, step, tile, place, tile.interior.contains(place.block),
                              visible);
    pairs.look_up(parameters_.schedule);
    pairs.change(scores[0]);
    pairs.weigh(scores[0]);
    PackedSquare weights;
    weights.round_from(scores[0]);
    if constexpr (Config::kKeepsValues) pairs.draw_dropout();

    Square gradients[1] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto& out_gradient = stream.take(kStrips + strip);
      if constexpr (Config::kKeepsValues) {
        PackedSquare kept[] = {weights};  // Anew for each strip, to spare its registers in between.
        pairs.drop(kept[0]);
        add_products_across<Element>(value_gradient_[strip], kept, out_gradient);
      }
      if constexpr (Config::kReadsValues) {
        add_products_along<Element, Element, kStripColumns>(
            gradients, left_rows(shared_.values, first_row(), strip * kStripPanels), out_gradient);
      }
    }
    if constexpr (!Config::kKeepsValues) pairs.draw_dropout();  // Earlier, it would spill.
    if constexpr (Config::kKeepsKeys) {
      pairs.through_softmax(gradients[0], scores[0]);
      finish_step(tile, stream, gradients[0]);
    } else if constexpr (Config::kRole == Role::kSlopes) {
      pairs.back_to_logits(gradients[0], scores[0]);
      const SlopeSums<Config> sums(shared_, pairs, scores[0], gradients[0]);
      in_turn(tile, place, [&](int64_t) {
        __syncthreads();
        sums.add_to(problem_, tile, place);
      });
    }
  }

  FMHA_DEVICE void finish_step(const Tile& tile, Stream<Config>& stream, const Square& gradients) {
    PackedSquare by_key[1];
    by_key[0].round_from(gradients);
    share(by_key[0]);
    in_turn(tile, stream.step(), [&](int64_t band) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        add_products_across<Element>(key_gradient_[strip], by_key,
                                     stream.take(2 * kStrips + strip));
        if (const int end = (strip + 1) * kStripColumns; end % (2 * kSumColumns) == 0) {
          add_query_gradient(band, end - 2 * kSumColumns);
        }
      }
    });
  }

  // Where sums must repeat, tiles add to a band's one after another. All threads must meet in `add`
  // before the first adds.
  template <class Add>
  FMHA_DEVICE void in_turn(const Tile& tile, const BackwardStep& place, Add add) {
    const int64_t band = problem_.band_index(tile.batch, tile.first_head + place.head, place.block);
    const bool in_order = problem_.forward.reproducible;
    if (in_order && anew(threadIdx.x) == 0)
      wait_for_count(problem_.scratch.additions + band, turn_at(tile, place.block));
    __syncwarp();
    add(band);
    if (in_order) {
      __threadfence();
      __syncthreads();
      if (anew(threadIdx.x) == 0)
        write_count(problem_.scratch.additions + band, next_turn_at(tile, place.block));
    }
  }

  FMHA_DEVICE int turn_at(const Tile& tile, int block) const {
    if constexpr (Config::kHasStretches) {
      return tile.turn_at(problem_.forward, block);
    } else {
      return tile.turn_at(block, Config::kBlockQueries, Config::kTileKeys);
    }
  }

  FMHA_DEVICE int next_turn_at(const Tile& tile, int block) const {
    return 1 + (Config::kHasStretches ? tile.first_key / Config::kTileKeys : turn_at(tile, block));
  }

  FMHA_DEVICE void share(PackedSquare& gradients) {
    const uint32_t lane = anew(lane_index()), own_row = first_row() + lane / 4;
#pragma unroll
    for (int index = 0; index < kLaneRows * PackedSquare::kPairs; ++index) {
      const int row = index % kLaneRows, pair = index / kLaneRows;
      uint4& chunk = shared_.score_gradients.chunk_at(own_row + 8 * row, 8 * pair);
      reinterpret_cast<uint32_t*>(&chunk)[lane % 4] = gradients.at(row, pair);
    }
  }

  // Here the warps are two by two: the squarer a warp's share, the less it reads. Each of its
  // additions covers one cache line.
  FMHA_DEVICE void add_query_gradient(int64_t band, int first_column) const {
    const int warp = anew(threadIdx.x) / kWarpThreads;
    const int first_query = warp % 2 * 2 * kWarpRows,
              column = first_column + warp / 2 * kSumColumns;
    if (!any_lane(column < problem_.scratch.band_chunks * kChunkSide)) return;
    Fragment<kSumColumns> terms[2] = {};
    add_transposed_products<Element>(terms, shared_.score_gradients, first_query, shared_.keys,
                                     column);
    float* const sums = problem_.scratch.chunk(band, 0) + column * kChunkSide +
                        warp % 2 * 2 * kWarpThreads + lane_index();
#pragma unroll
    for (int index = 0; index < kSumColumns; ++index) {
      add_if(true, sums + index / 2 * kWarpgroupThreads + index % 2 * kWarpThreads,
             terms[index % 2].values[index / 2]);
    }
  }

  FMHA_DEVICE void store(const Tile& tile) {
    const KeyGradients<Config> results = {problem_, parameters_.schedule, tile, first_row()};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (Config::kKeepsValues)
        results.store_values(value_gradient_[strip][0], strip * kStripColumns);
      if constexpr (Config::kKeepsKeys)
        results.store_keys(key_gradient_[strip][0], strip * kStripColumns);
    }
    if constexpr (may_have(Scores::kBias, Config::kScores)) {
      if (tile.bias_turns) count_warp_after_writes(tile.bias_turns);
    }
  }

  const Parameters& parameters_;
  const BackwardProblem& problem_;
  SharedMemory<Config>& shared_;
  Fragment<kStripColumns> key_gradient_[kStrips][1] = {}, value_gradient_[kStrips][1] = {};
};

}  // namespace fmha::portable_backward
