// What a score mod is: a step between the QK GEMM and the mask, with its derivative.
//
// A scale costs nothing inside a later FMA, so it travels beside the scores: logits are
// `scores * factor`. A mod is a struct with these members:
//
//   kFeature               Its bit in core/dispatch/features.h.
//   kSaturates             Whether it can make an infinite score finite.
//   kStashes               Whether its backward pass keeps values in the step's dS buffer.
//   kIsShift               Whether it only adds to scores. Otherwise its forward `apply` has a form
//                          that multiplies a last argument, the tangents, by its derivative.
//   factor_after(options)  The factor that it leaves.
//   Forward<Config>        The hooks below, and `apply(options, scores, factor, first_key)`.
//   Backward<Config>       The hooks below, and `apply(step, scores, factor)`.
//
// Both passes must round alike, so both call the mod's one `forward` formula. All lanes call every
// hook.
#pragma once

#include "kernels/common/tile/backward/warp_step.cuh"
#include "kernels/common/tile/forward/rows.cuh"

namespace fmha::score_mod {

// Rows are queries.
struct ForwardHooks {
  // Reads what holds for a whole tile.
  template <class Tile>
  FMHA_DEVICE void look_up(const LaneRows<Tile>&) {}
  // Starts a block's loads, under its QK GEMM. `has_next` says that the block before follows.
  FMHA_DEVICE void load(const ScoreOptions&, int /*first_key*/, bool /*has_next*/) {}
};

// Rows are keys. `Step` is a `WarpStep`. At large head sizes, one warpgroup runs `load` and `apply`
// and another runs `differentiate`. So members do not reach the last: only the dS buffer does.
struct BackwardHooks {
  template <class Step>
  FMHA_DEVICE void load(const Step&) {}
  // Sees P, right after `apply` and the softmax, and leaves it as it is.
  template <class Step, class Probs>
  FMHA_DEVICE void weigh(const Step&, Probs&) {}
  // Turns the gradient of the mod's result into that of its argument, in place.
  template <class Step, class Gradients>
  FMHA_DEVICE void differentiate(const Step&, Gradients&) {}
};

}  // namespace fmha::score_mod
