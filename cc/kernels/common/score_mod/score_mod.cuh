// Score mods: the one way from scores to logits, and back, that every kernel family calls.
//
// It runs those of the mods below that a kernel declares and a call has. hooks.cuh says what a mod
// is. Callers decide when each step runs, and how long its state stays in registers.
#pragma once

#include "kernels/common/score_mod/alibi.cuh"
#include "kernels/common/score_mod/bias.cuh"
#include "kernels/common/score_mod/function.cuh"
#include "kernels/common/score_mod/soft_cap.cuh"

namespace fmha {

namespace score_mod {

// A list of mods, and their state in one pass: `Pass<Mod>`.
template <class Config, template <class> class Pass, class... Mods>
struct Chain {
  template <class Visit>
  FMHA_DEVICE void first_to_last(const ScoreOptions&, Visit) {}
  template <class Visit>
  FMHA_DEVICE void last_to_first(const ScoreOptions&, Visit) {}
};

template <class Config, template <class> class Pass, class Mod, class... Later>
struct Chain<Config, Pass, Mod, Later...> {
  Pass<Mod> state;
  Chain<Config, Pass, Later...> later;

  // These call `visit(mod, state)` for the mods that the call has.
  template <class Visit>
  FMHA_DEVICE void first_to_last(const ScoreOptions& options, Visit visit) {
    visit_own(options, visit), later.first_to_last(options, visit);
  }
  template <class Visit>
  FMHA_DEVICE void last_to_first(const ScoreOptions& options, Visit visit) {
    later.last_to_first(options, visit), visit_own(options, visit);
  }

  template <class Wanted>
  FMHA_DEVICE Pass<Wanted>& get() {
    if constexpr (std::is_same_v<Wanted, Mod>) {
      return state;
    } else {
      return later.template get<Wanted>();
    }
  }

 private:
  template <class Visit>
  FMHA_DEVICE void visit_own(const ScoreOptions& options, Visit visit) {
    if constexpr (Config::may_have(Mod::kFeature)) {
      if (Config::has(options, Mod::kFeature)) visit(Mod{}, state);
    }
  }
};

template <class... Mods>
struct List {
  static_assert((Mods::kFeature | ...) == kScoreMods);
  static_assert((Mods::kStashes + ...) <= 1, "The dS buffer has room for one mod's derivatives.");

  static constexpr Features kSaturating = (feature_if(Mods::kSaturates, Mods::kFeature) | ...);

  // What the softmax must multiply the mods' results by, if the scores had to be by `scale`.
  template <class Config>
  static FMHA_DEVICE float factor_after(const ScoreOptions& options, float scale) {
    ((scale = Config::has(options, Mods::kFeature) ? Mods::factor_after(options) : scale), ...);
    return scale;
  }

  template <class Config>
  class Forward {
   public:
    // Once for a tile, or for each block where registers are scarce.
    template <class Tile>
    FMHA_DEVICE void look_up(const LaneRows<Tile>& rows, float scale) {
      // Unless every path sets it, ptxas would keep a mod's state through the whole mainloop.
      if constexpr (!Config::always_has(kBuiltInMods)) mods_ = {};
      scale_ = scale;
      mods_.first_to_last(rows.problem.options,
                          [&](auto, auto& mod) FMHA_INLINE { mod.look_up(rows); });
    }

    // This needs no scores, so it can run under the QK GEMM.
    FMHA_DEVICE void load(const ScoreOptions& options, int first_key, bool has_next = false) {
      mods_.first_to_last(
          options, [&](auto, auto& mod) FMHA_INLINE { mod.load(options, first_key, has_next); });
    }

    // In forward mode, the scores' `tangents` become the logits', but for the scale.
    template <class... Tangents>
    FMHA_DEVICE void apply(const ScoreOptions& options, Fragment<Config::kBlockN>& scores,
                           int first_key, Tangents&... tangents) {
      float factor = scale_;
      mods_.first_to_last(options, [&](auto kind, auto& mod) FMHA_INLINE {
        if constexpr (kind.kIsShift) {
          mod.apply(options, scores, factor, first_key);
        } else {
          mod.apply(options, scores, factor, first_key, tangents...);
        }
        factor = kind.factor_after(options);
      });
    }

    // For kernels that are tuned to a single mod.
    FMHA_DEVICE float scale() const { return scale_; }
    template <class Mod>
    FMHA_DEVICE auto& get() {
      return mods_.template get<Mod>();
    }

   private:
    template <class Mod>
    using Pass = typename Mod::template Forward<Config>;

    float scale_;
    Chain<Config, Pass, Mods...> mods_;
  };

  // For one step. `Step` is a `WarpStep`.
  template <class Config>
  class Backward {
   public:
    template <class Step>
    FMHA_DEVICE void load(const Step& step) {
      mods_.first_to_last(step.options(), [&](auto, auto& mod) FMHA_INLINE { mod.load(step); });
    }

    template <class Step>
    FMHA_DEVICE void apply(const Step& step, Fragment<Config::kBlockM>& scores) {
      float factor = step.tile.scale;
      mods_.first_to_last(step.options(), [&](auto kind, auto& mod) FMHA_INLINE {
        mod.apply(step, scores, factor);
        factor = kind.factor_after(step.options());
      });
    }

    template <class Step>
    FMHA_DEVICE void weigh(const Step& step, Fragment<Config::kBlockM>& probs) {
      if constexpr (Config::may_have(kScoreFunction))
        mods_.template get<Function>().weigh(step, probs);
    }

    // The logits' gradient becomes dS, that of the scaled scores, in place.
    template <class Step>
    FMHA_DEVICE void differentiate(const Step& step, Fragment<Config::kBlockM>& gradients) {
      mods_.last_to_first(step.options(),
                          [&](auto, auto& mod) FMHA_INLINE { mod.differentiate(step, gradients); });
    }

   private:
    template <class Mod>
    using Pass = typename Mod::template Backward<Config>;

    Chain<Config, Pass, Mods...> mods_;
  };
};

}  // namespace score_mod

// In the order in which they apply.
using ScoreMod =
    score_mod::List<score_mod::SoftCap, score_mod::Bias, score_mod::Alibi, score_mod::Function>;

}  // namespace fmha
