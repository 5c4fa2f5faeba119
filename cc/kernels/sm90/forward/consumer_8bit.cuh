// The computing side of the 8-bit Hopper forward kernels: one warpgroup and its slab of 64 rows.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/mainloop.cuh"

namespace fmha::sm90_forward {

// The tensor cores cut each e4m3 product off 13 bits below the sum so far. So every few blocks the
// sums go to float32 totals in memory, which only this thread touches. They then start again not
// from zero but from the other side of it, which halves their size where values have a mean.
template <class Config>
struct LongSums {
  static constexpr int kThreads = Config::kSlabs * kWarpgroupThreads;
  static constexpr float kRestart = -0.75f;  // With -1, the sums of noise would keep growing.

  Fragment<Config::kValueSize> recent;
  // The totals count 1 - kRestart times, and have yet to get this rescaling.
  float total_factors[kLaneRows];
  bool has_totals = false;

  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    recent.scale_rows(factors);
    total_factors[0] *= factors[0], total_factors[1] *= factors[1];
  }

  // At the end of a tile.
  FMHA_DEVICE void take_totals(const float4* totals) {
    total_factors[0] *= 1 - kRestart, total_factors[1] *= 1 - kRestart;
    with_totals(totals, [&](int group, float4 four) {
      float* const sums = recent.values + 4 * group;
      sums[0] = four.x, sums[1] = four.y, sums[2] = four.z, sums[3] = four.w;
    });
    has_totals = false;
  }

  FMHA_DEVICE void flush(float4* totals) {
    if (!any_lane(has_totals)) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) totals[group * kThreads] = four_of(group);
    } else if (!ByteMemory<Config>::kHasTotals &&
               !any_lane(total_factors[0] != 1.f || total_factors[1] != 1.f)) {
      // Peaks seldom move, and then global memory need not be waited for.
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        add_four(&totals[group * kThreads].x, four_of(group));
    } else {
      with_totals(totals, [&](int group, float4 four) { totals[group * kThreads] = four; });
    }
    recent.scale_rows({kRestart, kRestart});
    total_factors[0] = total_factors[1] = 1.f;
    has_totals = true;
  }

 private:
  static constexpr int kGroups = Config::kValueSize / 8;

  FMHA_DEVICE float4 four_of(int group) const {
    const float* const sums = recent.values + 4 * group;
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // Calls `use` with each four recent sums plus their totals, if there are any.
  template <class Use>
  FMHA_DEVICE void with_totals(const float4* totals, Use use) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Without a branch now and then, ptxas loads so far ahead that it spills.
      if (group % 8 == 0 && !any_lane(has_totals)) return;
      const float4 old = totals[group * kThreads], four = four_of(group);
      use(group,
          float4{fmaf(old.x, total_factors[0], four.x), fmaf(old.y, total_factors[0], four.y),
                 fmaf(old.z, total_factors[1], four.z), fmaf(old.w, total_factors[1], four.w)});
    }
  }
};

template <class Config>
class ByteConsumer {
 public:
  FMHA_DEVICE ByteConsumer(const ForwardProblem& problem, SharedMemory<Config>& shared, int warp)
      : problem_(problem), shared_(shared), stream_(problem, shared, warp) {}

  FMHA_DEVICE void run() { stream_.run(*this); }

 private:
  friend Stream<Config>;
  using Tile = typename Config::Tile;
  static constexpr int kKeys = Config::kBlockKeys;
  static constexpr bool kHasSharedTotals = ByteMemory<Config>::kHasTotals;
  static constexpr int kBlocksBetweenFlushes = (kHasSharedTotals ? 768 : 1024) / kKeys;
  static constexpr int kBlocksToFirstFlush = kBlocksBetweenFlushes / 2;  // Those start from zero.
  static_assert(ForwardProblem::kMostKeysWithoutTotals / kKeys < kBlocksToFirstFlush);

  struct Weighing : Config {
    static constexpr Scores kOptions = Scores::kMasked;
    static constexpr bool kHasScales = true, kMayLackRows = false;
    using Weight = E4m3;
  };

  struct Products {
    static constexpr bool kAreIntegers = std::is_same_v<typename Config::Product, Int8>;
    using Number = std::conditional_t<kAreIntegers, int, float>;

    std::conditional_t<kAreIntegers, uint32_t, float> values[kKeys / 2];

    FMHA_DEVICE Fragment<kKeys> as_floats() const {
      Fragment<kKeys> scores;
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index) scores.values[index] = Number(values[index]);
      return scores;
    }
  };

  FMHA_DEVICE void begin_stream() {
    Products products;
    stream_.wait_for_queries();
    stream_.issue_scores(products);
    stream_.pass_turn();
    Fragment<kKeys> scores = finish_scores<0>(products);
    weigh_first_block(scores, [] {});
    recent_blocks_ = 0;
  }

  // The next tile's first block also completes the output of `finished`.
  FMHA_DEVICE void follow(const Tile& finished) {
    Products products;
    stream_.wait_for_queries();
    issue_scores_and_values(products);
    const RowSummary summary = weigher_.summarize(problem_, finished);
    Fragment<kKeys> scores = finish_scores<1>(products);
    weigh_first_block(scores, [&] { finish_values(); });
    store(finished, summary);
    recent_blocks_ = 0;
  }

  FMHA_DEVICE void run_other_blocks() {
    auto shortcut = Weigher<Weighing>::shortcut(place());
    // A block ahead, so that no one waits for a scale.
    const auto next_factor = [&] { return shortcut.factor_at(problem_, stream_.block() - 1); };
    float factor = next_factor();
#pragma unroll 1
    while (stream_.block() > 0) {
      Products products;
      stream_.advance();
      issue_scores_and_values(products);
      const float own_factor = factor;
      factor = next_factor();
      const bool is_open = any_lane(shortcut.blocks.contains(stream_.block()));
      stream_.template wait_for_scores<1>(products);
      Fragment<kKeys> scores = products.as_floats();
      finish_values();
      if (!is_open || !weigher_.try_quickly(own_factor, scores, weights_)) {
        if constexpr (Products::kAreIntegers && !kHasSharedTotals) {
          // The widest output leaves no room to keep the floats through an attempt.
          wgmma::pin(products.values), scores = products.as_floats();
        }
        weigher_.find_logits(place(), scores);
        weigher_.weigh(place(), scores, out_, weights_);
        // That needed their registers.
        shortcut = Weigher<Weighing>::shortcut(place()), factor = next_factor();
      }
      if (++recent_blocks_ == kBlocksToFirstFlush + kBlocksBetweenFlushes)
        recent_blocks_ = kBlocksToFirstFlush;
      if (recent_blocks_ == kBlocksToFirstFlush) out_.flush(totals());
    }
  }

  FMHA_DEVICE void end_stream(const Tile& finished) {
    stream_.take_turn();
    issue_values();
    stream_.pass_turn();
    const RowSummary summary = weigher_.summarize(problem_, finished);
    finish_values();
    store(finished, summary);
  }

  FMHA_DEVICE typename Weigher<Weighing>::Place place() const {
    const Tile& tile = stream_.tile();
    return {{problem_, tile, stream_.warp_rows()}, stream_.block(), tile.interior[stream_.slab()]};
  }

  template <class Wait>
  FMHA_DEVICE void weigh_first_block(Fragment<kKeys>& scores, Wait wait_for_old_weights) {
    RowFactors unused;  // There is nothing to rescale yet.
    weigher_.start_tile(place());
    weigher_.find_logits(place(), scores);
    wait_for_old_weights();
    weigher_.weigh(place(), scores, unused, weights_);
  }

  FMHA_DEVICE void issue_scores_and_values(Products& products) {
    stream_.issue_scores(products);
    issue_values();
    stream_.pass_turn();
  }

  FMHA_DEVICE void issue_values() {
    stream_.issue_values(out_.recent, weights_, recent_blocks_ > 0);
  }
  FMHA_DEVICE void finish_values() { stream_.finish_values(out_.recent, weights_); }

  template <int kRunning>
  FMHA_DEVICE Fragment<kKeys> finish_scores(Products& products) {
    stream_.template wait_for_scores<kRunning>(products);
    __syncwarp();
    return products.as_floats();
  }

  FMHA_DEVICE float4* totals() const {
    const int thread = threadIdx.x - kWarpgroupThreads;
    if constexpr (kHasSharedTotals) return shared_.bytes.totals + thread;
    float* const slot = problem_.totals + size_t{blockIdx.x} * ForwardProblem::kTotalWords;
    return reinterpret_cast<float4*>(slot) + thread;
  }

  FMHA_DEVICE void store(const Tile& tile, const RowSummary& summary) {
    out_.take_totals(totals());
    store_results<typename Config::Element, Results::kBytes, Config::kScores>(
        problem_, tile, stream_.warp_rows(), summary, out_.recent);
  }

  const ForwardProblem& problem_;
  SharedMemory<Config>& shared_;
  Stream<Config> stream_;
  // 0 until a tile's first has overwritten the sums. Then it counts to each flush.
  int recent_blocks_;
  ByteFragment<kKeys> weights_;
  LongSums<Config> out_;
  Weigher<Weighing> weigher_;
};

}  // namespace fmha::sm90_forward
