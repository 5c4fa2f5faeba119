// When a warp of a 16-bit Hopper forward kernel runs each step of `ScoreMod` and of dropout.
//
// A kernel for one option looks its rows up once for each tile and keeps that in registers: while
// the tensor cores run, each read of shared memory takes hundreds of cycles. A general kernel lacks
// the registers to keep anything from one block to the next. In any other, all of this is empty.
#pragma once

#include "kernels/common/score_mod/dropout.cuh"
#include "kernels/common/score_mod/score_mod.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class BlockOptions {
 public:
  using Rows = LaneRows<typename Config::Tile>;
  static constexpr int kKeys = Config::kBlockN;

  FMHA_DEVICE BlockOptions(const ScoreOptions& options, SharedStorage<Config>& shared, int warp)
      : options_(options) {
    if constexpr (Config::always_has(kBias))
      score_mod_.template get<score_mod::Bias>().stage_in(shared.biases[warp]);
  }

  // This needs no scores, so it runs under the QK GEMM. `scale` is positive.
  template <bool kStartsTile>
  FMHA_DEVICE void prepare(const Rows& rows, float scale, int block, int first_key) {
    if constexpr (Config::may_have(kScoreMods)) {
      if constexpr (Config::kIsGeneral || kStartsTile) score_mod_.look_up(rows, scale);
      score_mod_.load(options_, first_key, block > 0);
    }
    if constexpr (Config::always_has(kDropout)) {
      if constexpr (kStartsTile) dropout_.look_up(rows);
      dropout_.draw(options_.dropout, first_key);
    }
  }

  template <int kColumns>
  FMHA_DEVICE void modify(Fragment<kColumns>& scores, int first_key) {
    if constexpr (Config::may_have(kScoreMods | kDropout)) {
      __syncwarp();
      score_mod_.apply(options_, scores, first_key);
    }
  }

  FMHA_DEVICE auto alibi_exponents(Fragment<kKeys>& scores, int first_key) {
    return score_mod_.template get<score_mod::Alibi>().exponents(scores, score_mod_.scale(),
                                                                 first_key);
  }

  template <class Probs>
  FMHA_DEVICE void drop(const Rows& rows, int first_key, Probs& probs) const {
    if constexpr (Config::always_has(kDropout)) {
      dropout_.drop(probs);
    } else if constexpr (Config::may_have(kDropout)) {
      if (Config::has(options_, kDropout)) dropout_.draw_and_drop(rows, first_key, probs);
    }
  }

 private:
  const ScoreOptions& options_;
  ScoreMod::Forward<Config> score_mod_;
  ForwardDropout<kKeys> dropout_;
};

}  // namespace fmha::sm90_forward
