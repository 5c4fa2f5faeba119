// The computing side of the 16-bit Hopper forward kernels: one warpgroup and its slab of 64 rows.
#pragma once

#include "kernels/common/tile/forward/epilogue.cuh"
#include "kernels/common/tile/forward/masks.cuh"
#include "kernels/common/tile/softmax.cuh"
#include "kernels/sm90/forward/mainloop.cuh"
#include "kernels/sm90/forward/options.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Consumer {
 public:
  FMHA_DEVICE Consumer(const ForwardProblem& problem, SharedMemory<Config>& shared, int warp)
      : problem_(problem),
        stream_(problem, shared, warp),
        options_(problem.options, shared, warp) {}

  FMHA_DEVICE void run() { stream_.run(*this); }

 private:
  friend Stream<Config>;
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr Scores kScores = Config::kScores;
  static constexpr bool kHasChanges = changes_scores(kScores);
  static constexpr bool kIsGeneral = kScores == Scores::kGeneral;
  // A tile's first block mostly needs its rows' keys from the table. They load under its product
  // where registers allow.
  static constexpr bool kReadsKeysEarly =
      Config::kHasStretches && Config::kSlabs < 3 && !kIsGeneral;
  static constexpr RoundedSums kRoundedSums = Config::kSumsByProduct    ? RoundedSums::kByProduct
                                              : Config::kKeepsResiduals ? RoundedSums::kByLanes
                                                                        : RoundedSums::kNone;
  static_assert(!kHasChanges || !Config::kWeighsEarly);

  // The steps of the stream.

  FMHA_DEVICE void begin_stream() {
    Fragment<kBlockKeys> scores;
    wait_for_queries();
    stream_.issue_scores(scores);
    stream_.pass_turn();
    finish_first_scores<0>(scores);
    start_softmax(scores);
    round_weights(scores);
    options_.drop(rows(), first_key(), weights_);
    out_is_started_ = false;
  }

  FMHA_DEVICE void follow(const Tile& finished) {
    // On a diagonal, or at the end of the keys, half of the first block is often enough.
    RowSummary summary;
    if (!kHasChanges && tile().last_block_keys[stream_.slab()] <= kBlockKeys / 2) {
      run_first_block<kHasChanges ? kBlockKeys : kBlockKeys / 2>(finished, summary);
    } else {
      run_first_block<kBlockKeys>(finished, summary);
    }
    store(finished, summary);
  }

  // Also completes the output of the tile before, and fills in its `summary`.
  template <int kKeys>
  FMHA_DEVICE void run_first_block(const Tile& finished, RowSummary& summary) {
    Fragment<kKeys> scores;
    wait_for_queries();
    issue_scores_and_values(scores);
    summary = softmax_.summarize(softmax_scale(finished));
    finish_first_scores<1>(scores);
    start_softmax(scores);
    finish_last_values(summary);
    round_weights(scores);
    options_.drop(rows(), first_key(), weights_);
    out_is_started_ = false;
  }

  // Interior blocks have a loop of their own, free of anything to do with masks. A general kernel
  // has so many branches in each block that one more costs nothing.
  FMHA_DEVICE void run_other_blocks() {
    const Range interior = tile().interior[stream_.slab()];
    const KeyBlocks blocks = tile().blocks;
#pragma unroll 1
    while (stream_.block() > 0) {
      if (!kIsGeneral && interior.contains(stream_.block() - 1)) {
#pragma unroll 1
        do {
          run_block<kIsGeneral>(blocks);
        } while (stream_.block() > interior.begin);
      } else {
        run_block<true>(blocks);
      }
    }
  }

  template <bool kMasked>
  FMHA_DEVICE void run_block(KeyBlocks blocks) {
    Fragment<kBlockKeys> scores;
    stream_.advance();
    const int key = kMasked ? first_key() : blocks.first_key_of(stream_.block(), kBlockKeys);
    issue_scores_and_values(scores);
    out_is_started_ = true;
    options_.template prepare<false>(rows(), positive_scale(tile().scale), stream_.block(), key);
    stream_.template wait_for_scores<1>(scores);
    if constexpr (kMasked) {
      options_.change(scores, key);
      if (!kIsGeneral || !stream_.is_interior()) mask(scores);
    }
    weigh<kMasked>(scores, key);
    options_.drop(rows(), first_key(), weights_);
  }

  template <bool kMasked>
  FMHA_DEVICE void weigh(Fragment<kBlockKeys>& scores, int key) {
    // Three slabs lack the registers to try a block that a table has masked.
    constexpr bool kMayTry = !Config::kHasStretches || Config::kSlabs < 3;
    const bool worth_trying = !kMasked || (kMayTry && !any_lane(softmax_.lacks_a_peak()));
    if constexpr (Config::kWeighsEarly) {
      // The wait stands in both branches because ptxas would hoist a single one above the work.
      PackedFragment<Element, kBlockKeys> next_weights;
      if (worth_trying && softmax_.try_with_old_peaks(scores, next_weights)) {
        finish_values();
        weights_ = next_weights;
        return;
      }
      finish_values();
    } else {
      finish_values();
      if constexpr (!kMasked && kScores == Scores::kSlopes) {
        if (softmax_.try_exponents(options_.sloped_exponents(scores, key), weights_)) return;
        options_.change(scores, key);
      } else {
        // Right before the exponentials, its arithmetic fills the gaps between them.
        if constexpr (!kMasked) options_.change(scores, key);
        if (worth_trying && softmax_.try_with_old_peaks(scores, weights_)) return;
      }
    }
    softmax_.update(scores, out_);
    round_weights(scores);
  }

  template <int kKeys>
  FMHA_DEVICE void round_weights(Fragment<kKeys>& scores) {
    weights_.round_from(scores);
    softmax_.add_rounded(weights_);
  }

  FMHA_DEVICE void end_stream(const Tile& finished) {
    stream_.take_turn();
    issue_values();
    stream_.pass_turn();
    RowSummary summary = softmax_.summarize(softmax_scale(finished));
    finish_last_values(summary);
    store(finished, summary);
  }

  // Tiles and their rows.

  FMHA_DEVICE const Tile& tile() const { return stream_.tile(); }

  FMHA_DEVICE LaneRows<Tile> rows() const { return {problem_, tile(), stream_.warp_rows()}; }

  FMHA_DEVICE int first_key() const {
    return tile().blocks.first_key_of(stream_.block(), kBlockKeys);
  }

  FMHA_DEVICE void store(const Tile& tile, RowSummary summary) {
    if constexpr (may_have(Scores::kDropout, kScores))
      summary.scale_output(problem_.options.dropout.factor);
    constexpr Results kResults = Config::kKeepsResiduals ? Results::kResiduals : Results::kPlain;
    store_results<Element, kResults, kScores>(problem_, tile, stream_.warp_rows(), summary, out_);
  }

  FMHA_DEVICE void wait_for_queries() {
    stream_.wait_for_queries();
    if (__builtin_expect(tile().scale < FLT_MIN, false)) move_sign_into_queries();
  }

  // For `positive_scale`: a negative scale negates the queries, and a zero one clears them.
  FMHA_DEVICE void move_sign_into_queries() {
    const uint32_t kept = tile().scale <= -FLT_MIN ? ~0u : 0u;
    const auto change = [&](uint32_t pair) { return (pair ^ 0x80008000u) & kept; };
    const int first_row = Config::kIsPlanned ? anew(stream_.first_row()) : stream_.first_row();
    stream_.queries().change_rows(first_row, first_row + kWarpRows, [&](uint4& chunk) {
      chunk = {change(chunk.x), change(chunk.y), change(chunk.z), change(chunk.w)};
    });
    fence_for_async_units();
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, Config::kSlabs + stream_.slab());
  }

  // Products.

  template <int kKeys>
  FMHA_DEVICE void issue_scores_and_values(Fragment<kKeys>& scores) {
    stream_.issue_scores(scores);
    issue_values();
    stream_.pass_turn();
  }

  FMHA_DEVICE void issue_values() { stream_.issue_values(out_, weights_, out_is_started_); }

  template <int kRunning, int kKeys>
  FMHA_DEVICE void finish_first_scores(Fragment<kKeys>& scores) {
    options_.template prepare<true>(rows(), positive_scale(tile().scale), stream_.block(),
                                    first_key());
    if constexpr (kReadsKeysEarly) first_keys_ = keys_in_table(rows());
    stream_.template wait_for_scores<kRunning>(scores);
    options_.change(scores, first_key());
  }

  FMHA_DEVICE void finish_values() {
    stream_.finish_values(out_, weights_);
    if constexpr (Config::kSumsByProduct) softmax_.add_rounded_sum(stream_.weight_sum());
  }

  FMHA_DEVICE void finish_last_values(RowSummary& summary) {
    stream_.finish_values(out_, weights_);
    if constexpr (Config::kSumsByProduct) summary.rounded_sum += sum_of_pairs(stream_.weight_sum());
  }

  // Softmax.

  FMHA_DEVICE float softmax_scale(const Tile& tile) const {
    const float scale = positive_scale(tile.scale);
    return kHasChanges ? problem_.options.factor_left(scale, kScores) : scale;
  }

  template <int kKeys>
  FMHA_DEVICE void mask(Fragment<kKeys>& scores, bool is_first = false) {
    if constexpr (Config::kHasStretches) {
      const RowKeys keys = kReadsKeysEarly && is_first ? first_keys_ : keys_in_table(rows());
      mask_by_table(rows(), keys, first_key(), scores);
    } else {
      mask_by_position(rows(), first_key(), scores);
    }
  }

  template <int kKeys>
  FMHA_DEVICE void start_softmax(Fragment<kKeys>& scores) {
    if (!stream_.is_interior()) mask(scores, true);
    softmax_.set_scale(softmax_scale(tile()));
    softmax_.reset(rows().is_live(kept_row()));
    softmax_.start(scores);
  }

  const ForwardProblem& problem_;
  Stream<Config> stream_;
  bool out_is_started_;  // A tile's first product overwrites the output, which saves clearing it.

  PackedFragment<Element, kBlockKeys> weights_;
  Fragment<Config::kValueSize> out_;
  OnlineSoftmax<Element, kHasChanges, kRoundedSums> softmax_;
  BlockOptions<Config> options_;
  RowKeys first_keys_;
};

}  // namespace fmha::sm90_forward
