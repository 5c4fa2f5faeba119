// The loads of the streamed forward kernel. A block's stages hold strips of Q and K, from the first
// columns to the last, and then those of V. In forward mode, half of each are tangents.
#pragma once

#include "kernels/sm80/forward/loads.cuh"

namespace fmha::sm80_forward {

// It keeps all stages filling but the one in use. All threads call all of this.
template <class Config>
class StripLoader {
 public:
  using Operand = typename Config::Prob;
  using Shared = SharedStorage<Config>;
  static constexpr int kMatrices = 1 + Config::kHasTangents;
  // Of one matrix in a stage.
  static constexpr int kValueStrips = Shared::kStageStrips / kMatrices;
  static constexpr int kDepthStrips = kValueStrips / 2;
  static constexpr int kSliceStrips = Config::kSliceColumns / kStripColumns<Operand>;

  // One thread, for a new tile.
  static FMHA_DEVICE void find_sources(const ForwardProblem& problem, Shared& shared) {
    const auto& tile = shared.tile.block_runs.latest();
    const int skipped = shared.tile.slice * Config::kSliceColumns * sizeof(Operand);
    const auto find = [&](int matrix, const void* query, const void* key, const void* value) {
      shared.sources[kQuery][matrix] = query_source(problem, tile, query);
      shared.sources[kKey][matrix] =
          key_source(problem, tile, key, problem.key_batch, problem.head_size * sizeof(Operand));
      RowSource values = key_source(problem, tile, value, problem.value_batch,
                                    problem.value_size * sizeof(Operand));
      values.first += skipped;
      values.bytes = min<int>(values.bytes - skipped, Config::kSliceColumns * sizeof(Operand));
      shared.sources[kValue][matrix] = values;
    };
    find(0, problem.query, problem.key, problem.value);
    if constexpr (Config::kHasTangents)
      find(1, problem.tangents.query, problem.tangents.key, problem.tangents.value);
  }

  FMHA_DEVICE StripLoader(const ForwardProblem& problem, Shared& shared)
      : problem_(problem),
        shared_(shared),
        rows_(problem, shared.tile.block_runs.latest()),
        block_(shared.tile.block_runs.latest().blocks.count - 1) {
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) start(stage);
  }

  FMHA_DEVICE int depth_strips() const { return strips_in(problem_.head_size * sizeof(Operand)); }
  FMHA_DEVICE int value_strips() const { return strips_in(shared_.sources[kValue][0].bytes); }

  // Goes on to the next stage. This waits for all threads, who must be done with the one before.
  FMHA_DEVICE void advance() {
    const int before = stage_;
    stage_ = before == kAhead ? 0 : before + 1;
    cp_async_wait<kAhead - 1>();
    if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll 2
      for (Strip& strip : shared_.stages[stage_])
        change_own_chunks(strip, [](uint4& chunk) { round_to_tf32(chunk); });
    }
    __syncthreads();
    start(before);
  }

  FMHA_DEVICE Strip& query(int strip, int matrix = 0) const { return own(strip, matrix); }
  FMHA_DEVICE Strip& key(int strip, int matrix = 0) const {
    return own(kDepthStrips + strip, matrix);
  }
  FMHA_DEVICE Strip& value(int strip, int matrix = 0) const { return own(strip, matrix); }

 private:
  enum { kQuery, kKey, kValue };
  static constexpr int kAhead = Config::kStages - 1;
  static constexpr int kFirstOfValues = 32;  // More than a row's strips.

  static FMHA_DEVICE int strips_in(int bytes) { return ceil_div(bytes, SwizzleAtom::kRowBytes); }

  FMHA_DEVICE Strip& own(int strip, int matrix) const {
    return shared_.stages[stage_][matrix * kValueStrips + strip];
  }

  // One group of copies.
  FMHA_DEVICE void start(int stage) {
    if (block_ >= 0) copy(shared_.stages[stage]);
    cp_async_commit();
  }

  FMHA_DEVICE void copy(Strip* stage) {
    const bool is_at_values = strip_ >= kFirstOfValues;
    if (strip_ == 0) rows_.find(block_);
    const auto query_rows = [&](int index) {
      return query_row(problem_, shared_.tile.block_runs.latest(),
                       shared_.tile.rows[opaque(copied_row(index))]);
    };
#pragma unroll 1
    for (int index = 0; index < Shared::kStageStrips; ++index) {
      const int matrix = index / kValueStrips, place = index % kValueStrips;
      if (!is_at_values && place < kDepthStrips) {
        copy_strip(stage[index], shared_.sources[kQuery][matrix], strip_ + place, query_rows);
      } else {
        copy_strip(stage[index], shared_.sources[is_at_values ? kValue : kKey][matrix],
                   strip_ + place - (is_at_values ? kFirstOfValues : kDepthStrips), rows_);
      }
    }
    strip_ += is_at_values ? kValueStrips : kDepthStrips;
    if (strip_ < (is_at_values ? kFirstOfValues + value_strips() : depth_strips())) return;
    block_ -= is_at_values, strip_ = is_at_values ? 0 : kFirstOfValues;
  }

  const ForwardProblem& problem_;
  Shared& shared_;
  KeyRows<Config> rows_;
  int block_, strip_ = 0;  // The next to load.
  int stage_ = kAhead;     // The one in use.
};

}  // namespace fmha::sm80_forward
