// When a warp of a 16-bit Hopper forward kernel does each part of its score options.
//
// A kernel for one option looks its rows up once for each tile. A general one lacks the registers
// to keep anything from one block to the next. In any other, all of this is empty.
#pragma once

#include "kernels/common/score_mod/score_mod.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class BlockOptions {
 public:
  using Rows = LaneRows<typename Config::Tile>;
  static constexpr int kKeys = Config::kBlockN;
  static constexpr Scores kScores = Config::kScores;

  FMHA_DEVICE BlockOptions(const ScoreOptions& options, SharedStorage<Config>& shared, int warp)
      : options_(options), changes_(options, bias_source(shared, warp)) {}

  // This needs no scores, so it runs under their product. `scale` is positive.
  template <bool kStartsTile>
  FMHA_DEVICE void prepare(const Rows& rows, float scale, int block, int first_key) {
    if constexpr (kIsGeneral || (kStartsTile && changes_scores(kScores)))
      changes_.look_up(rows, scale);
    if constexpr (kIsGeneral) changes_.load_bias(first_key);
    if constexpr (kScores == Scores::kBias) changes_.load_bias(first_key, block > 0);
    if constexpr (kScores == Scores::kDropout) {
      if constexpr (kStartsTile) dropper_.look_up(rows);
      dropper_.draw(rows.problem.options.dropout, first_key);
    }
  }

  template <int kColumns>
  FMHA_DEVICE void change(Fragment<kColumns>& scores, int first_key) {
    if constexpr (changes_scores(kScores)) {
      __syncwarp();
      changes_.apply(scores, first_key, Config::is_retry(options_));
    }
  }

  FMHA_DEVICE auto sloped_exponents(Fragment<kKeys>& scores, int first_key) const {
    return changes_.sloped_exponents(scores, first_key);
  }

  template <class Probs>
  FMHA_DEVICE void drop(const Rows& rows, int first_key, Probs& probs) const {
    if constexpr (kScores == Scores::kDropout) dropper_.drop(probs);
    if constexpr (kIsGeneral) dropper_.drop_if_asked(rows, first_key, probs);
  }

 private:
  static constexpr bool kIsGeneral = kScores == Scores::kGeneral;
  using Element = typename Config::Element;
  using BiasSource = std::conditional_t<kScores == Scores::kBias, StagedBias<Element, kKeys>,
                                        BiasFragment<Element, kKeys>>;

  static FMHA_DEVICE BiasSource bias_source(SharedStorage<Config>& shared, int warp) {
    if constexpr (kScores == Scores::kBias) {
      return BiasSource(shared.biases[warp]);
    } else {
      return {};
    }
  }

  const ScoreOptions& options_;
  ScoreChanges<kKeys, kScores, BiasSource> changes_;
  ForwardDropout<kKeys> dropper_;
};

}  // namespace fmha::sm90_forward
