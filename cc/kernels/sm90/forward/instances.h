// The Hopper forward kernels in this build. CMake generates the definitions from instances.cu.in.
#pragma once

#include "kernels/instance.h"

namespace fmha::sm90_forward {

const Instances& float16_instances();
const Instances& bfloat16_instances();

}  // namespace fmha::sm90_forward
