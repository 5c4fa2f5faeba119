// The consumers of the Hopper forward kernel for head sizes over 256, and for MLA.
//
// A 64-row tile's O fills two warpgroups, which keep about half of its columns each. The leader
// also computes P. The follower holds each PV GEMM back until the next QK is nearly done, so that
// it runs under the leader's softmax:
//
//   leader     | QK(n)  | softmax(n) | PV(n) | QK(n-1) | softmax(n-1) | PV(n-1) |
//   follower   |        | PV(n+1)    |                 | PV(n)        |
//
// Shared memory holds one block of K and one of V, in halves that are refilled one by one. With MLA
// it holds blocks of latents, in halves that serve QK and then one PV each: the leader's in K's
// buffers, and the follower's in V's.
#pragma once

#include "kernels/common/tile/forward/scaled_softmax.cuh"
#include "kernels/sm90/forward/prepare_q.cuh"
#include "kernels/sm90/forward/tile_walk.cuh"

namespace fmha::sm90_forward {

// What both warpgroups do: PV for their part of O, and its epilogue. Part 0 is the leader's.
template <class Config, int kPart>
class OutputPart {
 public:
  using Element = typename Config::Prob;  // Of both GEMMs.
  using Probs = PackedFragment<Element, Config::kBlockN>;

  FMHA_DEVICE OutputPart(const ForwardProblem& problem, SharedStorage<Config>& shared)
      : problem_(problem), shared_(shared) {}

  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) { out_.scale_rows(factors); }

  FMHA_DEVICE void skip_buffer() { state_.advance(); }

  // The leader has seen its latents arrive, for QK.
  FMHA_DEVICE void wait_for_values() {
    if constexpr (!kIsInKeys) shared_.value_pipeline.wait(state_);
  }

  // A tile's first block overwrites O.
  FMHA_DEVICE void issue_pv(Probs& probs, bool is_first) {
    const auto issue = [&](const auto* buffers) {
      wgmma::gemm_rs<Element, Config::kMaxGemmWidth>(
          out_.values, probs.words, wgmma::mn_major(buffers, state_.stage()), !is_first);
    };
    if constexpr (kIsInKeys) {
      issue(shared_.keys);
    } else {
      issue(shared_.values);
    }
  }

  template <int kRunning>
  FMHA_DEVICE void finish_pv(Probs& probs) {
    wgmma::wait<kRunning>(out_.values, probs.words);
    if (!kIsMla && __builtin_expect(Config::is_retry(problem_.options), false)) {
      shared_.cleared_values[kPart].spoil(probs, out_);
      __syncwarp();
    }
    if constexpr (kIsInKeys) {
      shared_.key_pipeline.release(state_);
    } else {
      shared_.value_pipeline.release(state_);
    }
    state_.advance();
    if (!kIsMla) skip_buffer();
  }

  FMHA_DEVICE void store(const typename Config::Tile& tile, const TileRow* warp_rows,
                         const RowSummary& summary) {
    const bool comes_first = kPart == kIsMla;
    store_output<Config>(problem_, tile, warp_rows, summary, out_,
                         comes_first ? 0 : Config::kValueSize - kColumns);
  }

 private:
  static constexpr bool kIsMla = Config::kIsMla, kIsInKeys = kIsMla && kPart == 0;
  static constexpr int kColumns =
      kPart == 0 ? Config::kValueSize - Config::kFollowerColumns : Config::kFollowerColumns;

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  PipelineState<kIsInKeys ? Config::kKeyStages : Config::kValueStages> state_;
  Fragment<kColumns> out_;
};

// Holds the follower's PV back.
template <class Config>
struct FollowersTurn {
  // Latents that must be widened need the time that this would take from them.
  static constexpr bool kExists = !(Config::kIsMla && Config::kWidens);
  static constexpr int kBarrier = 0, kThreads = 2 * kWarpgroupThreads;

  // Only once the follower has received the block's P, or the leader could arrive twice.
  static FMHA_DEVICE void give() {
    if (kExists) cutlass::arch::NamedBarrier::arrive(kThreads, kBarrier);
  }
  static FMHA_DEVICE void wait() {
    if (kExists) cutlass::arch::NamedBarrier::sync(kThreads, kBarrier);
  }
};

template <class Config>
class Follower {
 public:
  FMHA_DEVICE Follower(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : shared_(shared),
        first_row_(warp % kWarpgroupWarps * kWarpRows),
        walk_(shared.tiles),
        out_(problem, shared) {}

  FMHA_DEVICE void run() {
    if (!Config::kIsMla) out_.skip_buffer();  // The leader's half.
    while (walk_.next_run()) run_tile();
  }

 private:
  FMHA_DEVICE void run_tile() {
    if (Config::kSplitsUnevenly) out_.skip_buffer();  // Q's.
#pragma unroll 1
    for (bool is_first = true;; is_first = false, walk_.next_block()) {
      typename OutputPart<Config, 1>::Probs probs;
      float rescale[kLaneRows];
      shared_.handover.receive(handover_state_, first_row_, rescale, probs);
      if (any_lane(rescale[0] != 1.f || rescale[1] != 1.f)) out_.scale_rows(rescale);
      out_.wait_for_values();
      FollowersTurn<Config>::wait();
      out_.issue_pv(probs, is_first);
      out_.template finish_pv<0>(probs);
      if (walk_.is_last_block()) break;
    }
    out_.store(walk_.tile(), shared_.rows[0] + first_row_,
               shared_.handover.receive(handover_state_));
  }

  SharedStorage<Config>& shared_;
  const int first_row_;
  TileWalk<Config> walk_;
  PipelineState<1> handover_state_;
  OutputPart<Config, 1> out_;
};

// Its instructions from the end of one QK to the start of the next PV bound the kernel. So all that
// can run under a GEMM does.
template <class Config>
class Leader {
 public:
  FMHA_DEVICE Leader(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        first_row_(warp * kWarpRows),
        walk_(shared.tiles),
        out_(problem, shared) {}

  FMHA_DEVICE void run() {
    while (walk_.next_run()) run_tile();
  }

 private:
  using Element = typename OutputPart<Config, 0>::Element;
  using Probs = typename OutputPart<Config, 0>::Probs;
  using Scores = Fragment<Config::kBlockN>;
  using Softmax = ScaledSoftmax<Config>;
  static constexpr bool kIsMla = Config::kIsMla;
  static_assert(Config::kKeyStages == 2 && Config::kQueryStages == 1);

  // What the softmax needs to know of a block.
  struct Block {
    bool may_try_fast_path;
    float factor;
  };

  FMHA_DEVICE void run_tile() {
    Scores scores;
    Probs probs;
    softmax_.start_tile(place());
    prepare_query();
    Block block = read_block();
    issue_qk<0>(scores);
    bool is_first = true;
    finish_qk(scores, is_first);
#pragma unroll 1
    while (true) {
      const RowFactors rescale = compute_probs(block, scores, probs);
      shared_.handover.send(handover_state_, first_row_, rescale.of_row, probs);
      // With a GEMM in flight at a branch, ptxas would serialise them all.
      if (walk_.is_last_block()) break;
      walk_.next_block();
      out_.wait_for_values();
      out_.issue_pv(probs, is_first);
      block = read_block();
      issue_qk<0>(scores);
      out_.template finish_pv<1>(probs);
      finish_qk(scores, is_first = false);
    }
    out_.wait_for_values();
    out_.issue_pv(probs, is_first);
    shared_.handover.acquire(handover_state_);
    FollowersTurn<Config>::give();
    out_.template finish_pv<0>(probs);
    query_state_.advance();
    const RowSummary summary = softmax_.summarize(problem_, walk_.tile());
    shared_.handover.send(handover_state_, summary);
    out_.store(walk_.tile(), warp_rows(), summary);
  }

  FMHA_DEVICE void prepare_query() {
    shared_.query_pipelines[0].wait(query_state_);
    if constexpr (Config::kNarrowsQuery) {
      query_units_ = narrow_queries(shared_.queries[0][0], first_row_);
      fence_proxy_async();
      sync_warps();
    }
    if constexpr (Config::kSplitsUnevenly) {
      shared_.value_pipeline.wait(value_state_);
      load_q_to_regs(q_in_regs_, shared_.values[value_state_.stage()]);
      wgmma::fence_operands(q_in_regs_);
      __syncwarp();
      shared_.value_pipeline.release(value_state_);
      value_state_.advance();
      __syncwarp();
    }
  }

  FMHA_DEVICE Block read_block() const {
    const auto fast_path = Softmax::fast_path(place());
    Block block = {softmax_.may_try(fast_path.blocks.contains(walk_.block())),
                   fast_path.factor_at(problem_, walk_.block())};
    asm volatile("" : "+f"(block.factor));  // Or it would be read again.
    return block;
  }

  // In two parts. Of latents, that whose buffer came free last goes second.
  template <int kPart>
  FMHA_DEVICE void issue_qk(Scores& scores) {
    constexpr bool kIsInValues = kIsMla && kPart == !Config::kSplitsUnevenly;
    const auto issue = [&](auto& pipeline, auto state, const auto* buffers, int first_column) {
      pipeline.wait(state);
      // Or each step's descriptors would hold registers through the whole loop.
      const int zero = opaque(0);
      const auto keys = wgmma::k_major(buffers, state.stage() + zero);
      if constexpr (kIsInValues && Config::kSplitsUnevenly) {
        wgmma::gemm_rs<Element>(scores.values, q_in_regs_, keys, false);
      } else {
        const int atom = (first_column - Config::kFirstQueryColumn) / SwizzleAtom::kColumns;
        wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(shared_.queries[0], zero, atom), keys,
                                kPart > 0);
      }
    };
    if constexpr (kIsInValues && Config::kSplitsUnevenly) {
      issue(shared_.value_pipeline, value_state_, shared_.values, 0);
      value_state_.advance();
    } else if constexpr (kIsInValues) {
      issue(shared_.value_pipeline, key_state_, shared_.values, 0);
    } else {
      issue(shared_.key_pipeline, key_state_, shared_.keys,
            kIsMla ? Config::kFirstKeyColumn : kPart * Config::KeyBlock::kColumns);
    }
    if (!kIsMla || kPart == 1) key_state_.advance();
  }

  // After its first part has been issued.
  FMHA_DEVICE void finish_qk(Scores& scores, bool is_first) {
    issue_qk<1>(scores);
    if constexpr (!kIsMla) wgmma::wait<1>(), shared_.key_pipeline.release(0);
    shared_.handover.acquire(handover_state_);
    if (!is_first) FollowersTurn<Config>::give();
    wgmma::wait<0>(scores.values);
    if (!kIsMla) shared_.key_pipeline.release(1);
    if constexpr (kIsMla && Config::kMayRetry) {
      if (__builtin_expect(Config::is_retry(problem_.options), false)) clear_latents();
    }
    if (walk_.is_last_block()) shared_.query_pipelines[0].release(query_state_);
    __syncwarp();
  }

  // Those that are not finite have spoilt the scores of the rows that see them, and must spoil no
  // other.
  FMHA_DEVICE void clear_latents() {
    const int warp = first_row_ / kWarpRows, stage = key_state_.stage() ^ 1;
    sync_warps();
    if (warp < 2) {
      shared_.cleared_values[0].template clear<Element>(shared_.keys[stage], warp);
    } else {
      shared_.cleared_values[1].template clear<Element>(shared_.values[stage], warp - 2);
    }
    fence_proxy_async();
    sync_warps();
  }

  // Returns the factors by which it has rescaled O.
  FMHA_DEVICE RowFactors compute_probs(const Block& block, Scores& scores, Probs& probs) {
    if constexpr (Config::kNarrowsQuery) scores.scale_rows(query_units_.of_row);
    RowFactors rescale;
    if (!block.may_try_fast_path || !softmax_.try_fast_path(block.factor, scores, probs)) {
      const typename Softmax::Place at = place();
      softmax_.find_logits(at, scores);
      softmax_.online_softmax(at, scores, rescale, probs);
      if (any_lane(rescale.of_row[0] != 1.f || rescale.of_row[1] != 1.f))
        out_.scale_rows(rescale.of_row);
    }
    return rescale;
  }

  static FMHA_DEVICE void sync_warps() {
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, FollowersTurn<Config>::kBarrier + 1);
  }

  FMHA_DEVICE const TileRow* warp_rows() const { return shared_.rows[0] + first_row_; }
  FMHA_DEVICE typename Softmax::Place place() const {
    return {{problem_, walk_.tile(), warp_rows()}, walk_.block(), walk_.tile().interior[0]};
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int first_row_;
  TileWalk<Config> walk_;
  PipelineState<1> query_state_, handover_state_;
  PipelineState<Config::kKeyStages> key_state_;
  PipelineState<Config::kValueStages> value_state_;  // For QK, with `Config::kSplitsUnevenly`.
  OutputPart<Config, 0> out_;
  Softmax softmax_;
  RowFactors query_units_;
  uint32_t q_in_regs_[max(Config::kQColumnsInRegs / 4, 1)];
};

}  // namespace fmha::sm90_forward
