// The kernels for many short sequences, on every GPU.
#pragma once

#include "core/dispatch/features.h"
#include "core/scheduler/short_tile.h"
#include "kernels/kernel_image.h"

namespace fmha::short_attention {

inline constexpr Support kSupport = takes(kRowTable | kBias | kFloat32Bias | kDropout | kFloat32 |
                                          kResiduals | kMaxLogits | kTangents);

enum class Pass { kForward, kTangent, kBackward };

// As registers allow.
constexpr int warps_per_sm(int operand_bytes, Pass pass) {
  if (operand_bytes > 2) return pass == Pass::kTangent ? 8 : 12;
  return pass == Pass::kForward ? 16 : 12;
}

template <class Problem>
struct Params {
  Problem problem;
  ShortLayout layout;
};

// The launch sets the threads and shared memory. `type` is that of the inputs.
KernelImage forward_image(DataType type);
KernelImage tangent_image(DataType type);
KernelImage backward_image(DataType type);

}  // namespace fmha::short_attention
