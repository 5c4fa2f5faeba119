// The cp.async pipeline of the portable backward kernel. A step's items are Q, dO and Q again, each
// a strip of columns at a time.
#pragma once

#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm80/backward/loads.cuh"

namespace fmha::sm80_backward {

// What both ways of buffering share.
template <class Config>
class StepLoader {
 public:
  FMHA_DEVICE const QBlockStats* stats() const { return shared_.stats + opaque(parity_); }
  FMHA_DEVICE const BackwardStep& step() const { return shared_.steps[opaque(parity_)]; }
  // After a step's last item.
  FMHA_DEVICE bool has_another_step() const { return next_step().block >= 0; }

 protected:
  FMHA_DEVICE StepLoader(const Params& params, const BackwardTile& tile,
                         SharedStorage<Config>& shared)
      : params_(params), tile_(tile), shared_(shared) {
    announce(tile.first_step());
  }

  // Its block is negative after the last. All threads have it once they have synced.
  FMHA_DEVICE const BackwardStep& next_step() const { return shared_.steps[opaque(parity_) ^ 1]; }

  FMHA_DEVICE BackwardStep find_next_step() {
    BackwardStep next = step();
    if (!params_.scheduler.advance(next, tile_.blocks)) next.block = -1;
    announce(next);
    return next;
  }

  // One group of copies. Item 0 is always of the next step.
  FMHA_DEVICE void start(BackwardStep step, int item, int stage) {
    if (step.block >= 0) copy(step, item, shared_.strips[stage]);
    cp_async_commit();
  }

  const Params& params_;
  const BackwardTile& tile_;
  SharedStorage<Config>& shared_;
  int parity_ = 1;  // Of the step in use. The next one and its statistics go to the other buffers.

 private:
  FMHA_DEVICE void announce(BackwardStep next) {
    if (threadIdx.x == 0) shared_.steps[parity_ ^ 1] = next;
  }

  FMHA_DEVICE void copy(BackwardStep step, int item, typename Config::Strip& target) const {
    const StepSources& sources = shared_.sources;
    RowSource source = item / Config::kStrips == 1 ? sources.dout : sources.queries;
    const int skipped = item % Config::kStrips * 2 * Config::kStripColumns;
    source.first = row_address(source.first + skipped, step.head, source.bytes);
    source.bytes -= skipped;
    const int q_block = step.head * params_.problem.scratch.q_blocks_per_head + step.block;
    // One branch for all rows: with a predicate on each, other calls lose 4%.
    if (!Config::kIsTall && params_.problem.confines_nan()) {
      const int own_first = opaque(copied_row(0));
      const float* const shifts = sources.stats[q_block].shifts + stats_index(own_first);
      cp_async_rows(target, source, [&](int index) {
        static_assert(stats_index(kRowsCopiedAtOnce) == kRowsCopiedAtOnce);
        const int offset = index * kRowsCopiedAtOnce;
        const int row = step.block * Config::kBlockM + own_first + offset;
        const float shift = __ldg(shifts + offset);
        // With `&&`, each load would wait for the row before, at a cost of up to 23%.
        return sources.live.contains(row) & !QBlockStats::must_clear(shift) ? row : -1;
      });
    } else {
      copy_live_rows(target, source, step.block * Config::kBlockM, sources.live);
    }

    const uint32_t thread = opaque(threadIdx.x);
    if (item > 0 || thread >= sizeof(QBlockStats) / sizeof(uint4)) return;
    cp_async(reinterpret_cast<uint4*>(shared_.stats + (parity_ ^ 1)) + thread,
             reinterpret_cast<const uint4*>(sources.stats + q_block) + thread, true);
  }
};

// A ring, in which all buffers are filling but the one in use. This lets head size 256 fit.
template <class Config>
class RingPipeline : public StepLoader<Config> {
 public:
  FMHA_DEVICE RingPipeline(const Params& params, const BackwardTile& tile,
                           SharedStorage<Config>& shared)
      : StepLoader<Config>(params, tile, shared) {
#pragma unroll
    for (int item = 0; item < kAhead; ++item) this->start(tile.first_step(), item, item);
  }

  // This waits for all threads, who must be done with the item before.
  FMHA_DEVICE const typename Config::Strip& take(int item) {
    cp_async_wait<kAhead - 1>();
    __syncthreads();
    // Where the buffers divide a step evenly, this is a constant.
    const int before = kItems % Config::kStages == 0 ? (item + kAhead) % Config::kStages : stage_;
    stage_ = before == kAhead ? 0 : before + 1;
    if (item == 0) this->parity_ = opaque(this->parity_ ^ 1);
    const int later = item + kAhead;
    this->start(later < kItems    ? this->step()
                : later == kItems ? this->find_next_step()
                                  : this->next_step(),
                later % kItems, before);
    return this->shared_.strips[stage_];
  }

 private:
  static constexpr int kItems = (Config::kComputesDk ? 3 : 2) * Config::kStrips;
  static constexpr int kAhead = Config::kStages - 1;
  static_assert(kAhead >= 2, "A barrier must come between writing a step and asking for it.");
  static_assert(kAhead <= kItems, "Statistics have buffers for only two steps.");

  int stage_ = kAhead;  // The one in use.
};

// Where a strip holds whole rows, Q stays for its second use. It alternates between two buffers,
// and dO has the third.
template <class Config>
class WholeRowPipeline : public StepLoader<Config> {
 public:
  FMHA_DEVICE WholeRowPipeline(const Params& params, const BackwardTile& tile,
                               SharedStorage<Config>& shared)
      : StepLoader<Config>(params, tile, shared) {
    this->start(tile.first_step(), 0, 0);
    this->start(tile.first_step(), 1, kDoutStage);
  }

  // This waits for all threads.
  FMHA_DEVICE const typename Config::Strip& take(int item) {
    if (item == 1) {
      // Only to keep ptxas from starting the next MMAs early, and spilling.
      if (!Config::kIsTall) __syncthreads();
      return this->shared_.strips[kDoutStage];
    }
    if (item == 0) {
      cp_async_wait<0>();
      __syncthreads();
      this->parity_ = opaque(this->parity_ ^ 1);
      this->start(this->find_next_step(), 0, this->parity_ ^ 1);
      // With few warps, it costs less to clear rows than to wait for which to leave out.
      if (Config::kIsTall && any_lane(this->stats()->has_rows_to_clear)) {
        if (const int warp = warp_in_warpgroup(); warp < 2)
          clear_marked_rows(this->shared_.strips[warp ? kDoutStage : this->parity_], this->stats());
        __syncthreads();
      }
    } else {
      __syncthreads();
      this->start(this->next_step(), 1, kDoutStage);
    }
    return this->shared_.strips[opaque(this->parity_)];
  }

 private:
  static constexpr int kDoutStage = 2;
  static_assert(Config::kStages == 3);
};

template <class Config>
using Pipeline = std::conditional_t<Config::kStrips == 1 && Config::kComputesDk,
                                    WholeRowPipeline<Config>, RingPipeline<Config>>;

}  // namespace fmha::sm80_backward
