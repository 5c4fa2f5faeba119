// The consumer of the 16-bit Hopper forward kernels: one warpgroup and its tile of 64 rows.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/list_reader.cuh"
#include "kernels/common/tile/forward/masks.cuh"
#include "kernels/common/tile/softmax.cuh"
#include "kernels/sm90/forward/mainloop.cuh"
#include "kernels/sm90/forward/options.cuh"
#include "kernels/sm90/forward/prepare_q.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Consumer {
 public:
  FMHA_DEVICE Consumer(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem),
        mainloop_(problem, shared, warp),
        options_(problem.options, shared, warp) {
    if constexpr (Config::kKeepsResiduals) softmax_.follow(problem.max_logits);
    if constexpr (Config::may_have(kPagedKv)) softmax_.allow_slack(problem.row_max_slack);
  }

  FMHA_DEVICE void run() { mainloop_.run(*this); }

 private:
  friend Mainloop<Config>;
  using Prob = typename Config::Prob;
  using Tile = typename Config::Tile;
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr bool kHasOptions = Config::may_have(kScoreMods | kDropout);
  static constexpr bool kHasBlockLists = Config::kHasBlockLists;
  static constexpr bool kIsGeneral = Config::kIsGeneral;
  // A tile's first block mostly needs its rows' key ranges from the row table. They load under its
  // QK GEMM where registers allow.
  static constexpr bool kReadsKeysEarly =
      Config::kHasBlockRuns && Config::kWgTiles < 3 && !kIsGeneral && !kHasBlockLists;
  static constexpr RoundedSums kRoundedSums = Config::kSumsByMma        ? RoundedSums::kByMma
                                              : Config::kKeepsResiduals ? RoundedSums::kByLanes
                                                                        : RoundedSums::kNone;
  static_assert(!kHasOptions || !Config::kEarlySoftmax);
  // Score mods and the backward pass know nothing of a row's own scale.
  static_assert(!Config::kNarrowsQuery || !(kHasOptions || Config::kKeepsResiduals));

  // The steps that `Mainloop::run` calls.

  FMHA_DEVICE void start_first_tile() {
    Fragment<kBlockN> scores;
    wait_for_queries();
    mainloop_.issue_qk(scores);
    mainloop_.ping_pong_arrive();
    finish_first_scores<0>(scores);
    start_softmax(scores);
    round_probs(scores);
    options_.drop(rows(), first_key(), probs_);
    out_is_started_ = false;
  }

  FMHA_DEVICE void switch_tile(const Tile& finished) {
    // On a diagonal, or at the end of the keys, half of the first block is often enough.
    RowSummary summary;
    constexpr bool kMayHalve = !kHasOptions && !kHasBlockLists && !Config::kWidens;
    if (kMayHalve && tile().last_block_keys[mainloop_.wg_tile()] <= kBlockN / 2) {
      run_first_block<kMayHalve ? kBlockN / 2 : kBlockN>(finished, summary);
    } else {
      run_first_block<kBlockN>(finished, summary);
    }
    store(finished, summary);
  }

  // Also completes the output of the tile before, and fills in its `summary`.
  template <int kKeys>
  FMHA_DEVICE void run_first_block(const Tile& finished, RowSummary& summary) {
    Fragment<kKeys> scores;
    wait_for_queries();
    issue_qk_and_pv(scores);
    summary = summarize(finished);
    finish_first_scores<1>(scores);
    start_softmax(scores);
    wait_last_pv(summary);
    round_probs(scores);
    options_.drop(rows(), first_key(), probs_);
    out_is_started_ = false;
  }

  // Interior blocks have a loop of their own, free of anything to do with masks. A general kernel
  // has so many branches in each block that one more costs nothing.
  FMHA_DEVICE void run_other_blocks() { kHasBlockLists ? run_list() : run_consecutive_blocks(); }

  // Interior blocks come last, and need no registers for bits.
  FMHA_DEVICE void run_list() {
    const int interior = max(tile().interior[0].end, 0);
#pragma unroll 1
    while (mainloop_.block() > interior) run_block<true>({});
#pragma unroll 1
    while (mainloop_.block() > 0) run_block<false>({});
  }

  FMHA_DEVICE void run_consecutive_blocks() {
    const Range interior = tile().interior[mainloop_.wg_tile()];
    const KeyBlocks blocks = tile().blocks;
#pragma unroll 1
    while (mainloop_.block() > 0) {
      if (!kIsGeneral && interior.contains(mainloop_.block() - 1)) {
#pragma unroll 1
        do {
          run_block<kIsGeneral>(blocks);
        } while (mainloop_.block() > interior.begin);
      } else {
        run_block<true>(blocks);
      }
    }
  }

  template <bool kMasked>
  FMHA_DEVICE void run_block(KeyBlocks blocks) {
    Fragment<kBlockN> scores;
    mainloop_.advance();
    int key = kMasked ? first_key() : blocks.first_key_of(mainloop_.block(), kBlockN);
    if constexpr (kHasBlockLists) {
      mainloop_.issue_qk(scores);
      list_.template advance<kMasked>(mainloop_.block());  // PV's registers wait for QK anyway.
      key = first_key();
      issue_pv();
      mainloop_.ping_pong_arrive();
      if constexpr (kMasked) list_.add_row_masks(rows());
    } else {
      issue_qk_and_pv(scores);
    }
    out_is_started_ = true;
    options_.template prepare<false>(rows(), positive_scale(tile().scale), mainloop_.block(), key);
    mainloop_.template wait_qk<1>(scores);
    if constexpr (kMasked) {
      options_.modify(scores, key);
      if (!kHasBlockLists && (!kIsGeneral || !mainloop_.is_interior())) mask(scores);
    }
    if constexpr (kMasked && kHasBlockLists) {
      softmax_under_bits(scores);
    } else {
      online_softmax<kMasked>(scores, key);
    }
    options_.drop(rows(), first_key(), probs_);
  }

  FMHA_DEVICE void softmax_under_bits(Fragment<kBlockN>& scores) {
    const bool worth_trying = !any_lane(softmax_.lacks_row_max());
    const auto mask_group = list_.group_masker(scores);
    if constexpr (Config::kEarlySoftmax) {
      PackedFragment<Prob, kBlockN> next_probs;
      if (worth_trying && softmax_.try_in_groups(mask_group, scores, next_probs)) {
        wait_pv();
        probs_ = next_probs;
        return;
      }
      wait_pv();
    } else {
      wait_pv();
      if (worth_trying && softmax_.try_in_groups(mask_group, scores, probs_)) return;
    }
    mask(scores);
    softmax_.update(scores, out_);
    round_probs(scores);
  }

  template <bool kMasked>
  FMHA_DEVICE void online_softmax(Fragment<kBlockN>& scores, int key) {
    // Three warpgroups lack the registers to try the stale row max on a block that a row table
    // masks.
    constexpr bool kMayTry = !Config::kHasBlockRuns || Config::kWgTiles < 3;
    const bool worth_trying = !kMasked || (kMayTry && !any_lane(softmax_.lacks_row_max()));
    if constexpr (Config::kEarlySoftmax) {
      // The wait stands in both branches because ptxas would hoist a single one above the work.
      PackedFragment<Prob, kBlockN> next_probs;
      if (worth_trying && softmax_.try_stale_max(scores, next_probs)) {
        wait_pv();
        probs_ = next_probs;
        return;
      }
      wait_pv();
    } else {
      wait_pv();
      if constexpr (!kMasked && Config::always_has(kAlibi) &&
                    !Config::may_have(kScoreMods & ~kAlibi)) {
        if (softmax_.try_exponents(options_.alibi_exponents(scores, key), probs_)) return;
        options_.modify(scores, key);
      } else {
        // Right before the exponentials, the score mod's arithmetic fills the gaps between them.
        if constexpr (!kMasked) options_.modify(scores, key);
        if (worth_trying && softmax_.try_stale_max(scores, probs_)) return;
      }
    }
    softmax_.update(scores, out_);
    round_probs(scores);
  }

  template <int kKeys>
  FMHA_DEVICE void round_probs(Fragment<kKeys>& scores) {
    probs_.round_from(scores);
    softmax_.add_rounded(probs_);
  }

  FMHA_DEVICE void finish_last_tile(const Tile& finished) {
    mainloop_.ping_pong_sync();
    issue_pv();
    mainloop_.ping_pong_arrive();
    RowSummary summary = summarize(finished);
    wait_last_pv(summary);
    store(finished, summary);
  }

  // Tiles and their rows.

  FMHA_DEVICE const Tile& tile() const { return mainloop_.tile(); }

  FMHA_DEVICE LaneRows<Tile> rows() const { return {problem_, tile(), mainloop_.warp_rows()}; }

  FMHA_DEVICE int first_key() const {
    if constexpr (kHasBlockLists) return list_.first_key();
    return tile().first_key_of(mainloop_.block(), kBlockN);
  }

  FMHA_DEVICE void store(const Tile& tile, RowSummary summary) {
    if constexpr (Config::may_have(kDropout)) summary.scale_output(problem_.options.dropout.factor);
    if (Config::kFoldsScales && !problem_.value_scales.is_by_row)
      summary.scale_output(problem_.value_scales.at(tile.place.batch, 0, tile.place.key_head));
    store_output<Config>(problem_, tile, mainloop_.warp_rows(), summary, out_);
  }

  FMHA_DEVICE void wait_for_queries() {
    mainloop_.wait_for_queries();
    if (__builtin_expect(tile().scale < FLT_MIN, false)) move_sign_into_queries();
    if constexpr (Config::kNarrowsQuery) {
      query_units_ = narrow_queries(mainloop_.queries(), opaque(mainloop_.first_row()));
      publish_queries();
    }
    mainloop_.move_q_to_regs();
  }

  // For `positive_scale`: multiplies the queries by -1, or by 0, which keeps NaN.
  FMHA_DEVICE void move_sign_into_queries() {
    using Element = typename Config::Element;
    const uint32_t signs = tile().scale <= -FLT_MIN ? pack<Element>(-1.f, -1.f) : 0u;
    const auto change = [&](uint32_t pair) { return fma_pairs<Element>(pair, signs, 0); };
    const int first_row =
        Config::kIsPlanned ? opaque(mainloop_.first_row()) : mainloop_.first_row();
    mainloop_.queries().change_rows(first_row, first_row + kWarpRows, [&](uint4& chunk) {
      chunk = {change(chunk.x), change(chunk.y), change(chunk.z), change(chunk.w)};
    });
    publish_queries();
  }

  FMHA_DEVICE void publish_queries() const {
    fence_proxy_async();
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, Config::kWgTiles + mainloop_.wg_tile());
  }

  // GEMMs.

  template <int kKeys>
  FMHA_DEVICE void issue_qk_and_pv(Fragment<kKeys>& scores) {
    mainloop_.issue_qk(scores);
    issue_pv();
    mainloop_.ping_pong_arrive();
  }

  FMHA_DEVICE void issue_pv() { mainloop_.issue_pv(out_, probs_, out_is_started_); }

  template <int kRunning, int kKeys>
  FMHA_DEVICE void finish_first_scores(Fragment<kKeys>& scores) {
    if constexpr (kHasBlockLists) list_.start(rows(), mainloop_.block());
    options_.template prepare<true>(rows(), positive_scale(tile().scale), mainloop_.block(),
                                    first_key());
    if constexpr (kReadsKeysEarly) first_keys_ = keys_in_table(rows());
    mainloop_.template wait_qk<kRunning>(scores);
    options_.modify(scores, first_key());
  }

  FMHA_DEVICE void wait_pv() {
    mainloop_.wait_pv(out_, probs_);
    if constexpr (Config::kSumsByMma) softmax_.add_rounded_sum(mainloop_.prob_sum());
  }

  FMHA_DEVICE void wait_last_pv(RowSummary& summary) {
    mainloop_.wait_pv(out_, probs_);
    if constexpr (Config::kSumsByMma) summary.rounded_sum += sum_of_pairs(mainloop_.prob_sum());
  }

  // Softmax.

  FMHA_DEVICE float softmax_scale(const Tile& tile) const {
    const float scale = positive_scale(tile.scale);
    return ScoreMod::factor_after<Config>(problem_.options, scale);
  }

  FMHA_DEVICE RowSummary summarize(const Tile& tile) const {
    if constexpr (Config::kNarrowsQuery) {
      return softmax_.summarize();
    } else {
      return softmax_.summarize(softmax_scale(tile));
    }
  }

  template <int kKeys>
  FMHA_DEVICE void mask(Fragment<kKeys>& scores, bool is_first = false) {
    if constexpr (kHasBlockLists) {
      list_.mask(scores);
    } else if constexpr (Config::kHasBlockRuns) {
      const RowKeys keys = kReadsKeysEarly && is_first ? first_keys_ : keys_in_table(rows());
      mask_by_table(rows(), keys, first_key(), scores);
    } else {
      mask_by_position(rows(), first_key(), scores);
    }
  }

  template <int kKeys>
  FMHA_DEVICE void start_softmax(Fragment<kKeys>& scores) {
    if (!mainloop_.is_interior()) mask(scores, true);
    if constexpr (Config::kNarrowsQuery) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        // No score could tell a smaller scale from this one, as in a row of zeros. NaN stays.
        constexpr float kMinScale = 0x1p-80f;
        const float scale = softmax_scale(tile()) * query_units_.of_row[row];
        softmax_.set_scale(scale < kMinScale ? kMinScale : scale, row);
      }
    } else {
      softmax_.set_scale(softmax_scale(tile()));
    }
    softmax_.reset(rows().is_live(kept_row()));
    softmax_.start(scores);
  }

  const ForwardProblem& problem_;
  Mainloop<Config> mainloop_;
  bool out_is_started_;  // A tile's first PV GEMM overwrites O, which saves clearing it.

  PackedFragment<Prob, kBlockN> probs_;
  Fragment<Config::kValueSize> out_;
  OnlineSoftmax<Prob, kHasOptions, kRoundedSums, float, 1 + Config::kNarrowsQuery> softmax_;
  RowFactors query_units_;  // From a tile's `wait_for_queries` to its `start_softmax`.
  BlockOptions<Config> options_;
  RowKeys first_keys_;
  ListReader list_;
};

}  // namespace fmha::sm90_forward
