// The portable forward kernels in this build. CMake generates the definitions from instances.cu.in.
#pragma once

#include "kernels/instance.h"

namespace fmha::sm80_forward {

const Instances& float16_instances();
const Instances& bfloat16_instances();

}  // namespace fmha::sm80_forward
