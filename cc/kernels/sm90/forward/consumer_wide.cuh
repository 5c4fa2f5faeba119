// The consumers of the Hopper forward kernel for head sizes over 256, and for MLA.
//
// A 64-row tile's O fills two warpgroups, which keep half of its columns each. The leader also
// computes P. The follower holds each PV GEMM back until the next QK is under way, so that it runs
// under the leader's softmax:
//
//   leader     | QK(n)  | softmax(n) | PV(n) | QK(n-1) | softmax(n-1) | PV(n-1) |
//   follower   |        | PV(n+1)    |                 | PV(n)        |
//
// Shared memory holds one block of K and one of V, in halves that are refilled one by one. With MLA
// it holds two blocks of latents, in halves that serve QK and then one PV each. The follower's half
// comes free last, so QK takes it last.
#pragma once

#include "arch/narrowing.cuh"
#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/tile_walk.cuh"

namespace fmha::sm90_forward {

template <class Config>
class ConsumerWide {
 public:
  FMHA_DEVICE ConsumerWide(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        half_(warp / kWarpgroupWarps),
        first_row_(warp % kWarpgroupWarps * kWarpRows),
        walk_(shared.tiles) {}

  FMHA_DEVICE void run() {
    if (half_ == 0) {
      while (walk_.next_run()) lead();
    } else {
      while (walk_.next_run()) follow();
    }
  }

 private:
  using Element = typename Config::Prob;  // Of both GEMMs.
  using Softmax = ScaledSoftmax<Config>;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kKeys = Config::kBlockN, kOwnColumns = Config::kValueSize / 2;
  static constexpr int kTurn = 0, kLeader = 1;  // Named barriers.
  static constexpr int kBothThreads = 2 * kWarpgroupThreads;
  static constexpr bool kNarrowsQuery = !std::is_same_v<Element, typename Config::Element>;
  using Probs = PackedFragment<Element, kKeys>;
  static constexpr bool kIsMla = Config::kIsMla;
  // Latents that must be widened need the time that holding a PV back would take from them.
  static constexpr bool kHoldsBack = !(kIsMla && Config::kWidens);
  static_assert(Config::kKeyStages == 2 && Config::kQueryStages == 1);

  FMHA_DEVICE void lead() {
    Fragment<kKeys> scores;
    Probs probs;
    softmax_.start_tile(place());
    shared_.query_pipelines[0].wait(query_state_);
    if constexpr (kNarrowsQuery) narrow_query();
    issue_qk<0>(scores);
    bool is_first = true;
    finish_qk(scores, is_first);
#pragma unroll 1
    while (true) {
      const RowFactors rescale = compute_probs(scores, probs);
      shared_.handover.send(handover_state_, first_row_, rescale.of_row, &probs);
      rescale_out(rescale.of_row);
      // With a GEMM in flight at a branch, ptxas would serialise them all.
      if (walk_.is_last_block()) break;
      walk_.next_block();
      issue_pv<0>(probs, is_first);
      issue_qk<0>(scores);
      finish_pv<0, 1>(probs);
      finish_qk(scores, is_first = false);
    }
    if (kHoldsBack) NamedBarrier::arrive(kBothThreads, kTurn);
    issue_pv<0>(probs, is_first);
    finish_pv<0, 0>(probs);
    query_state_.advance();
    const RowSummary summary = softmax_.summarize(problem_, walk_.tile());
    shared_.handover.send(handover_state_, summary);
    store_output<Config>(problem_, walk_.tile(), warp_rows(), summary, out_,
                         kIsMla ? kOwnColumns : 0);
  }

  FMHA_DEVICE void follow() {
#pragma unroll 1
    for (bool is_first = true;; is_first = false, walk_.next_block()) {
      Probs probs;
      float rescale[kLaneRows];
      // Before P is taken, or the leader could arrive twice.
      if (kHoldsBack) NamedBarrier::sync(kBothThreads, kTurn);
      shared_.handover.receive(handover_state_, first_row_, rescale, &probs);
      rescale_out(rescale);
      issue_pv<1>(probs, is_first);
      finish_pv<1, 0>(probs);
      if (walk_.is_last_block()) break;
    }
    store_output<Config>(problem_, walk_.tile(), warp_rows(),
                         shared_.handover.receive(handover_state_), out_, kIsMla ? 0 : kOwnColumns);
  }

  // In place, with a quad for each row.
  FMHA_DEVICE void narrow_query() {
    auto& queries = shared_.queries[0][0];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto for_each_chunk = [&](auto visit) {
#pragma unroll 3
        for (int column = 8 * quad_lane(); column < Config::kHeadSize; column += 32)
          visit(queries.chunk_at(first_row_ + row_in_warp(row), column));
      };
      RowNarrower narrower;
      for_each_chunk([&](uint4 chunk) {
        narrower.add(chunk.x), narrower.add(chunk.y), narrower.add(chunk.z), narrower.add(chunk.w);
      });
      query_units_[row] = narrower.find_unit();
      for_each_chunk([&](uint4& chunk) {
        const uint4 old = chunk;
        chunk = {narrower(old.x), narrower(old.y), narrower(old.z), narrower(old.w)};
      });
    }
    fence_proxy_async();
    NamedBarrier::sync(kWarpgroupThreads, kLeader);
  }

  // Where each half of a block lies. Half 0 is the leader's.

  FMHA_DEVICE PipelineState<2> state_of(int half, uint32_t blocks) const {
    return PipelineState<2>(kIsMla ? blocks : 2 * blocks + half);
  }

  template <bool kIsOfKeys>
  FMHA_DEVICE auto& pipeline() const {
    return kIsOfKeys ? shared_.key_pipeline : shared_.value_pipeline;
  }

  template <bool kIsOfKeys>
  FMHA_DEVICE auto* buffers() const {
    if constexpr (kIsOfKeys) {
      return shared_.keys;
    } else {
      return shared_.values;
    }
  }

  template <int kHalf>
  FMHA_DEVICE void issue_qk(Fragment<kKeys>& scores) {
    constexpr bool kIsOfKeys = !kIsMla || kHalf == 0;
    constexpr int kFirstAtom = (kIsMla ? 1 - kHalf : kHalf) * kOwnColumns / SwizzleAtom::kColumns;
    const PipelineState<2> at = state_of(kHalf, key_blocks_);
    pipeline<kIsOfKeys>().wait(at);
    // Or each step's descriptors would hold registers through the whole loop.
    const int zero = opaque(0);
    wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(shared_.queries[0], zero, kFirstAtom),
                            wgmma::k_major(buffers<kIsOfKeys>(), at.stage() + zero), kHalf > 0);
  }

  // After its first half has been issued.
  FMHA_DEVICE void finish_qk(Fragment<kKeys>& scores, bool is_first) {
    issue_qk<1>(scores);
    wgmma::wait<1>();
    if (!kIsMla) shared_.key_pipeline.release(state_of(0, key_blocks_));
    if (kHoldsBack && !is_first) NamedBarrier::arrive(kBothThreads, kTurn);
    wgmma::wait<0>(scores.values);
    if (!kIsMla) shared_.key_pipeline.release(state_of(1, key_blocks_));
    if constexpr (kIsMla && Config::kMayRetry) {
      if (__builtin_expect(Config::is_retry(problem_.options), false)) clear_latents();
    }
    ++key_blocks_;
    if (walk_.is_last_block()) shared_.query_pipelines[0].release(query_state_);
    __syncwarp();
  }

  // Those that are not finite have spoilt the scores of the rows that see them, and must spoil no
  // other.
  FMHA_DEVICE void clear_latents() {
    const int warp = first_row_ / kWarpRows, stage = state_of(0, key_blocks_).stage();
    NamedBarrier::sync(kWarpgroupThreads, kLeader);
    if (warp < 2) {
      shared_.cleared_values[0].template clear<Element>(shared_.keys[stage], warp);
    } else {
      shared_.cleared_values[1].template clear<Element>(shared_.values[stage], warp - 2);
    }
    fence_proxy_async();
    NamedBarrier::sync(kWarpgroupThreads, kLeader);
  }

  FMHA_DEVICE RowFactors compute_probs(Fragment<kKeys>& scores, Probs& probs) {
    const typename Softmax::Place at = place();
    const auto fast_path = Softmax::fast_path(at);
    if constexpr (kNarrowsQuery) scores.scale_rows(query_units_);
    RowFactors rescale;
    if (!softmax_.may_try(fast_path.blocks.contains(at.block)) ||
        !softmax_.try_fast_path(fast_path.factor_at(problem_, at.block), scores, probs)) {
      softmax_.find_logits(at, scores);
      softmax_.online_softmax(at, scores, rescale, probs);
    }
    return rescale;
  }

  FMHA_DEVICE void rescale_out(const float (&rescale)[kLaneRows]) {
    if (any_lane(rescale[0] != 1.f || rescale[1] != 1.f)) out_.scale_rows(rescale);
  }

  // A tile's first block overwrites O.
  template <int kHalf>
  FMHA_DEVICE void issue_pv(Probs& probs, bool is_first) {
    constexpr bool kIsOfKeys = kIsMla && kHalf == 0;
    const PipelineState<2> at = state_of(kHalf, value_blocks_);
    if (!kIsOfKeys) shared_.value_pipeline.wait(at);
    wgmma::gemm_rs<Element, Config::kMaxGemmWidth>(
        out_.values, probs.words, wgmma::mn_major(buffers<kIsOfKeys>(), at.stage()), !is_first);
  }

  template <int kHalf, int kRunning>
  FMHA_DEVICE void finish_pv(Probs& probs) {
    wgmma::wait<kRunning>(out_.values, probs.words);
    if (!kIsMla && __builtin_expect(Config::is_retry(problem_.options), false)) {
      shared_.cleared_values[kHalf].spoil(probs, out_);
      __syncwarp();
    }
    pipeline<kIsMla && kHalf == 0>().release(state_of(kHalf, value_blocks_++));
  }

  FMHA_DEVICE const TileRow* warp_rows() const { return shared_.rows[0] + first_row_; }
  FMHA_DEVICE typename Softmax::Place place() const {
    return {{problem_, walk_.tile(), warp_rows()}, walk_.block(), walk_.tile().interior[0]};
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int half_, first_row_;
  TileWalk<Config> walk_;
  PipelineState<1> query_state_, handover_state_;
  uint32_t key_blocks_ = 0, value_blocks_ = 0;
  Fragment<kOwnColumns> out_;
  Softmax softmax_;
  float query_units_[kLaneRows];
};

}  // namespace fmha::sm90_forward
