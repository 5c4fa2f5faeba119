// An attention kernel as the host sees it.
#pragma once

#include <vector>

#include "core/dispatch/variant.h"
#include "kernels/kernel_image.h"

namespace fmha {

// A variant, compiled for one 16-bit type. One that needs a score function has no code yet.
struct Instance {
  const Variant* variant;
  KernelImage image;
  KernelImage inference_image = image;
  bool has_inference_kernel = false;  // Then that lacks the code for residuals and retries.
  int min_sm_shared_bytes = 0;        // A GPU with less on an SM gets another kernel.
};

using Instances = std::vector<Instance>;

}  // namespace fmha
