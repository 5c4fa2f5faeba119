// An attention kernel as the host sees it.
#pragma once

#include <vector>

#include "core/dispatch/variant.h"
#include "kernels/kernel_image.h"

namespace fmha {

// A variant, compiled for one 16-bit type.
struct Instance {
  const Variant* variant;
  KernelImage image;
  KernelImage inference_image =
      image;  // Without the code for residuals and retries, if it differs.
};

using Instances = std::vector<Instance>;

}  // namespace fmha
