// The kernels for many short sequences, on every GPU.
#pragma once

#include "core/dispatch/features.h"
#include "core/scheduler/short_tile.h"
#include "kernels/kernel_image.h"

namespace fmha::short_attention {

inline constexpr Support kSupport = takes(kRowTable | kBias | kFloat32Bias | kDropout | kFloat32 |
                                          kResiduals | kMaxLogits | kTangents);

enum class Pass { kForward, kTangent, kBackward };

// As registers allow. Chunks leave shared memory for only two CTAs.
constexpr int warps_per_sm(int operand_bytes, Pass pass, bool is_chunked) {
  if (is_chunked) return 8;
  return (pass == Pass::kForward ? 16 : 12) - (operand_bytes > 2 ? 4 : 0);
}

template <class Problem>
struct Params {
  Problem problem;
  ShortLayout layout;
};

FMHA_HOST_DEVICE const ForwardProblem& forward_of(const ForwardProblem& problem) { return problem; }
FMHA_HOST_DEVICE const ForwardProblem& forward_of(const BackwardProblem& problem) {
  return problem.forward;
}

// The launch sets the threads and shared memory. `type` is that of the inputs.
KernelImage forward_image(DataType type, bool is_chunked);
KernelImage tangent_image(DataType type, bool is_chunked);
KernelImage backward_image(DataType type, bool is_chunked);
using FindImage = decltype(&forward_image);

}  // namespace fmha::short_attention
