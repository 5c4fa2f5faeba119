// The Hopper backward kernels in this build. CMake generates the definitions from instances.cu.in.
#pragma once

#include <vector>

#include "core/data_type.h"
#include "core/dispatch/sm90_backward_variants.h"
#include "kernels/kernel_image.h"

namespace fmha::sm90_backward {

struct Instance {
  const Sm90BackwardVariant* variant;
  KernelImage image;
};

const std::vector<Instance>& float16_instances();
const std::vector<Instance>& bfloat16_instances();

inline const std::vector<Instance>& instances(DataType type) {
  return type == DataType::kFloat16 ? float16_instances() : bfloat16_instances();
}

}  // namespace fmha::sm90_backward
