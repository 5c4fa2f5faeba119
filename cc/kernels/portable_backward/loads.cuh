// The loads of the portable backward kernel, in which all threads share. Dead rows become zeros.
#pragma once

#include "arch/async_copy.cuh"
#include "kernels/portable_backward/config.cuh"

namespace fmha::portable_backward {

template <class Target>
FMHA_DEVICE void copy_live_rows(Target& target, RowSource source, int first_row, Range live) {
  const int own_first = first_row + anew(copied_row(0));
  start_copying_rows(target, source, [&](int index) {
    const int row = own_first + index * kRowsCopiedAtOnce;
    return live.contains(row) ? row : -1;
  });
}

FMHA_DEVICE StepSources sources_of(const BackwardProblem& problem, const BackwardTile& tile) {
  const ForwardProblem& forward = problem.forward;
  const int64_t token = int64_t{tile.batch} * forward.queries;
  const int step = forward.query_steps.token, heads = forward.query_heads;
  return {RowSource::of(forward.query, 2 * forward.head_size,
                        token * step + tile.first_head + tile.gap_heads, step),
          RowSource::of(problem.out_gradient, 2 * forward.value_size,
                        token * heads + tile.first_head, heads),
          problem.scratch.statistics + problem.band_index(tile.batch, tile.first_head, 0),
          tile.visibility.transposed().live_keys()};
}

// They belong to the next group of copies.
template <class Config>
FMHA_DEVICE void load_keys_and_values(const ForwardProblem& problem, const BackwardTile& tile,
                                      SharedMemory<Config>& shared) {
  const auto load = [&](auto& target, const void* array, const BatchSharing& sharing, int size) {
    const RowSteps steps = problem.key_steps;
    const int64_t token = int64_t{sharing.element_for(tile.batch)} * problem.keys;
    const int64_t first = token * steps.token + tile.key_head * steps.head;
    copy_live_rows(target, RowSource::of(array, 2 * size, first, steps.token), tile.first_key,
                   tile.visibility.live_keys());
  };
  load(shared.keys, problem.key, problem.key_batch, problem.head_size);
  if constexpr (Config::kKeepsKeys)
    load(shared.values, problem.value, problem.value_batch, problem.value_size);
}

// A step goes through its queries, the output's gradient and its queries again, a strip of columns
// at a time. Streaming these is what lets head size 256 fit. All buffers are filling but the one in
// use.
template <class Config>
class StripStream {
 public:
  static constexpr int kStrips = Config::kStrips, kItems = (Config::kKeepsKeys ? 3 : 2) * kStrips;

  FMHA_DEVICE StripStream(const Parameters& parameters, const BackwardTile& tile,
                          SharedMemory<Config>& shared)
      : parameters_(parameters), tile_(tile), shared_(shared), loading_(tile.first_step()) {
#pragma unroll
    for (int item = 0; item < kAhead; ++item) start(item, item);
  }

  // `item` counts within the step. This waits for all threads, who must be done with the one
  // before.
  FMHA_DEVICE const typename Config::Strip& take(int item) {
    wait_for_groups<kAhead - 1>();
    __syncthreads();
    // Where the buffers divide a step evenly, this is a constant.
    const int before = kItems % Config::kStages == 0 ? (item + kAhead) % Config::kStages : stage_;
    stage_ = before == kAhead ? 0 : before + 1;
    if (item == 0) parity_ ^= 1;
    start((item + kAhead) % kItems, before);
    return shared_.strips[stage_];
  }

  FMHA_DEVICE const BandStatistics* statistics() const {
    return shared_.statistics + anew(parity_);
  }
  FMHA_DEVICE const BackwardStep& step() const { return shared_.steps[anew(parity_)]; }
  // After a step's last item.
  FMHA_DEVICE bool has_another_step() const { return shared_.steps[anew(parity_) ^ 1].block >= 0; }

 private:
  static constexpr int kAhead = Config::kStages - 1;
  static_assert(kAhead >= 2, "A barrier must come between writing a step and asking for it.");
  static_assert(kAhead <= kItems, "Statistics have buffers for only two steps.");

  FMHA_DEVICE void start(int item, int stage) {
    const bool has_more = loading_.block >= 0;
    if (item == 0 && threadIdx.x == 0) shared_.steps[parity_ ^ 1] = loading_;
    if (has_more) copy(item, shared_.strips[stage]);
    end_group_of_copies();
    if (item == kItems - 1 && has_more && !parameters_.schedule.advance(loading_, tile_.blocks)) {
      loading_.block = -1;
    }
  }

  FMHA_DEVICE void copy(int item, typename Config::Strip& target) const {
    const StepSources& sources = shared_.sources;
    RowSource source = item / kStrips == 1 ? sources.out_gradient : sources.queries;
    const int skipped = item % kStrips * 2 * Config::kStripColumns;
    source.first = row_address(source.first + skipped, loading_.head, source.bytes);
    source.bytes -= skipped;
    copy_live_rows(target, source, loading_.block * Config::kBlockQueries, sources.live);
    if (const uint32_t thread = anew(threadIdx.x);
        item == 0 && thread < sizeof(BandStatistics) / sizeof(uint4)) {
      const BandStatistics* const source = sources.statistics +
                                           loading_.head * parameters_.problem.scratch.head_bands +
                                           loading_.block;
      start_copy(reinterpret_cast<uint4*>(shared_.statistics + (parity_ ^ 1)) + thread,
                 reinterpret_cast<const uint4*>(source) + thread, true);
    }
  }

  const Parameters& parameters_;
  const BackwardTile& tile_;
  SharedMemory<Config>& shared_;
  BackwardStep loading_;  // Its block is negative after the last.
  int stage_ = kAhead;    // The one in use.
  int parity_ = 1;        // Of the step in use. The next one's statistics go to the other buffer.
};

}  // namespace fmha::portable_backward
