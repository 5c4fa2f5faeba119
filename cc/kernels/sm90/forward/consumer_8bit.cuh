// The consumer of the FP8 and INT8 Hopper forward kernels: one warpgroup and its tile of 64 rows.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/mainloop.cuh"

namespace fmha::sm90_forward {

// Two-level accumulation. The tensor cores truncate each FP8 product 13 bits below the accumulator.
// So every few blocks it is flushed to the float32 `o_accum` in memory, which only this thread
// touches. It then restarts not from zero but from the other side of it, which halves its size
// where values have a mean.
template <class Config>
struct TwoLevelAccumulator {
  static constexpr int kThreads = Config::kWgTiles * kWarpgroupThreads;
  static constexpr float kRestart = -0.75f;  // With -1, sums of noise would keep growing.

  Fragment<Config::kValueSize> recent;
  // `o_accum` counts 1 - kRestart times, and has yet to get this rescale.
  float o_accum_rescale[kLaneRows];
  bool has_o_accum = false;

  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    recent.scale_rows(factors);
    o_accum_rescale[0] *= factors[0], o_accum_rescale[1] *= factors[1];
  }

  // At the end of a tile.
  FMHA_DEVICE void add_o_accum(const float4* o_accum) {
    o_accum_rescale[0] *= 1 - kRestart, o_accum_rescale[1] *= 1 - kRestart;
    with_o_accum(o_accum, [&](int group, float4 four) {
      float* const sums = recent.values + 4 * group;
      sums[0] = four.x, sums[1] = four.y, sums[2] = four.z, sums[3] = four.w;
    });
    has_o_accum = false;
  }

  FMHA_DEVICE void flush(float4* o_accum) {
    if (!any_lane(has_o_accum)) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) o_accum[group * kThreads] = four_of(group);
    } else if (!SharedStorage8Bit<Config>::kHasOAccum &&
               !any_lane(o_accum_rescale[0] != 1.f || o_accum_rescale[1] != 1.f)) {
      // The row max seldom moves, and then an atomic add avoids waiting for global memory.
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        red_add4(&o_accum[group * kThreads].x, four_of(group));
    } else {
      with_o_accum(o_accum, [&](int group, float4 four) { o_accum[group * kThreads] = four; });
    }
    recent.scale_rows({kRestart, kRestart});
    o_accum_rescale[0] = o_accum_rescale[1] = 1.f;
    has_o_accum = true;
  }

 private:
  static constexpr int kGroups = Config::kValueSize / 8;

  FMHA_DEVICE float4 four_of(int group) const {
    const float* const sums = recent.values + 4 * group;
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // Calls `use` with each four floats of `recent` plus their `o_accum`, if there is one.
  template <class Use>
  FMHA_DEVICE void with_o_accum(const float4* o_accum, Use use) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Without a branch now and then, ptxas loads so far ahead that it spills.
      if (group % 8 == 0 && !any_lane(has_o_accum)) return;
      const float4 old = o_accum[group * kThreads], four = four_of(group);
      use(group,
          float4{fmaf(old.x, o_accum_rescale[0], four.x), fmaf(old.y, o_accum_rescale[0], four.y),
                 fmaf(old.z, o_accum_rescale[1], four.z), fmaf(old.w, o_accum_rescale[1], four.w)});
    }
  }
};

template <class Config>
class Consumer8Bit {
 public:
  FMHA_DEVICE Consumer8Bit(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem), shared_(shared), mainloop_(problem, shared, warp) {}

  FMHA_DEVICE void run() { mainloop_.run(*this); }

 private:
  friend Mainloop<Config>;
  using Tile = typename Config::Tile;
  static constexpr int kKeys = Config::kBlockN;
  static constexpr bool kOAccumInSmem = SharedStorage8Bit<Config>::kHasOAccum;
  static constexpr int kBlocksBetweenFlushes = (kOAccumInSmem ? 768 : 1024) / kKeys;
  static constexpr int kBlocksToFirstFlush = kBlocksBetweenFlushes / 2;  // It starts from zero.
  static_assert(ForwardProblem::kMaxKeysWithoutOAccum / kKeys < kBlocksToFirstFlush);

  struct QkAccumulator {
    static constexpr bool kAreIntegers = std::is_same_v<typename Config::QkElement, Int8>;
    using Number = std::conditional_t<kAreIntegers, int, float>;

    std::conditional_t<kAreIntegers, uint32_t, float> values[kKeys / 2];

    FMHA_DEVICE Fragment<kKeys> as_floats() const {
      Fragment<kKeys> scores;
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index) scores.values[index] = Number(values[index]);
      return scores;
    }
  };

  FMHA_DEVICE void start_first_tile() {
    QkAccumulator acc_s;
    mainloop_.wait_for_queries();
    mainloop_.issue_qk(acc_s);
    mainloop_.ping_pong_arrive();
    Fragment<kKeys> scores = finish_scores<0>(acc_s);
    first_block_softmax(scores, [] {});
    recent_blocks_ = 0;
  }

  // The next tile's first block also completes the output of `finished`.
  FMHA_DEVICE void switch_tile(const Tile& finished) {
    QkAccumulator acc_s;
    mainloop_.wait_for_queries();
    issue_qk_and_pv(acc_s);
    const RowSummary summary = softmax_.summarize(problem_, finished);
    Fragment<kKeys> scores = finish_scores<1>(acc_s);
    first_block_softmax(scores, [&] { wait_pv(); });
    store(finished, summary);
    recent_blocks_ = 0;
  }

  FMHA_DEVICE void run_other_blocks() {
    auto fast_path = ScaledSoftmax<Config>::fast_path(place());
    // Loaded a block ahead, so that no one waits for a scale.
    const auto next_factor = [&] { return fast_path.factor_at(problem_, mainloop_.block() - 1); };
    float factor = next_factor();
#pragma unroll 1
    while (mainloop_.block() > 0) {
      QkAccumulator acc_s;
      mainloop_.advance();
      issue_qk_and_pv(acc_s);
      const float own_factor = factor;
      factor = next_factor();
      const bool is_open = any_lane(fast_path.blocks.contains(mainloop_.block()));
      mainloop_.template wait_qk<1>(acc_s);
      Fragment<kKeys> scores = acc_s.as_floats();
      wait_pv();
      if (!is_open || !softmax_.try_fast_path(own_factor, scores, probs_)) {
        if constexpr (QkAccumulator::kAreIntegers && !kOAccumInSmem) {
          // The widest output leaves no room to keep the floats through an attempt.
          wgmma::fence_operands(acc_s.values), scores = acc_s.as_floats();
        }
        softmax_.find_logits(place(), scores);
        softmax_.online_softmax(place(), scores, out_, probs_);
        // Found again, since the slow path needed their registers.
        fast_path = ScaledSoftmax<Config>::fast_path(place()), factor = next_factor();
      }
      if (++recent_blocks_ == kBlocksToFirstFlush + kBlocksBetweenFlushes)
        recent_blocks_ = kBlocksToFirstFlush;
      if (recent_blocks_ == kBlocksToFirstFlush) out_.flush(o_accum());
    }
  }

  FMHA_DEVICE void finish_last_tile(const Tile& finished) {
    mainloop_.ping_pong_sync();
    issue_pv();
    mainloop_.ping_pong_arrive();
    const RowSummary summary = softmax_.summarize(problem_, finished);
    wait_pv();
    store(finished, summary);
  }

  FMHA_DEVICE typename ScaledSoftmax<Config>::Place place() const {
    const Tile& tile = mainloop_.tile();
    return {{problem_, tile, mainloop_.warp_rows()},
            mainloop_.block(),
            tile.interior[mainloop_.wg_tile()]};
  }

  template <class Wait>
  FMHA_DEVICE void first_block_softmax(Fragment<kKeys>& scores, Wait wait_for_old_probs) {
    RowFactors unused;  // There is nothing to rescale yet.
    softmax_.start_tile(place());
    softmax_.find_logits(place(), scores);
    wait_for_old_probs();
    softmax_.online_softmax(place(), scores, unused, probs_);
  }

  FMHA_DEVICE void issue_qk_and_pv(QkAccumulator& acc_s) {
    mainloop_.issue_qk(acc_s);
    issue_pv();
    mainloop_.ping_pong_arrive();
  }

  FMHA_DEVICE void issue_pv() { mainloop_.issue_pv(out_.recent, probs_, recent_blocks_ > 0); }
  FMHA_DEVICE void wait_pv() { mainloop_.wait_pv(out_.recent, probs_); }

  template <int kRunning>
  FMHA_DEVICE Fragment<kKeys> finish_scores(QkAccumulator& acc_s) {
    mainloop_.template wait_qk<kRunning>(acc_s);
    __syncwarp();
    return acc_s.as_floats();
  }

  FMHA_DEVICE float4* o_accum() const {
    const int thread = threadIdx.x - kWarpgroupThreads;
    if constexpr (kOAccumInSmem) return shared_.bytes.o_accum + thread;
    float* const slot = problem_.o_accum + size_t{blockIdx.x} * ForwardProblem::kOAccumWords;
    return reinterpret_cast<float4*>(slot) + thread;
  }

  FMHA_DEVICE void store(const Tile& tile, const RowSummary& summary) {
    out_.add_o_accum(o_accum());
    store_output<Config>(problem_, tile, mainloop_.warp_rows(), summary, out_.recent);
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  Mainloop<Config> mainloop_;
  // 0 until a tile's first block has overwritten the accumulator. Then it counts to each flush.
  int recent_blocks_;
  Fp8Fragment<kKeys> probs_;
  TwoLevelAccumulator<Config> out_;
  ScaledSoftmax<Config> softmax_;
};

}  // namespace fmha::sm90_forward
