// The Hopper forward kernels in this build. CMake generates the definitions from instances.cu.in.
#pragma once

#include <vector>

#include "core/data_type.h"
#include "core/dispatch/sm90_forward_variants.h"
#include "kernels/kernel_image.h"

namespace fmha::sm90_forward {

struct Instance {
  const Sm90ForwardVariant* variant;
  KernelImage image;
  KernelImage inference_image;  // The same, unless the variant `has_inference_kernel`.
};

const std::vector<Instance>& float16_instances();
const std::vector<Instance>& bfloat16_instances();

inline const std::vector<Instance>& instances(DataType type) {
  return type == DataType::kFloat16 ? float16_instances() : bfloat16_instances();
}

}  // namespace fmha::sm90_forward
