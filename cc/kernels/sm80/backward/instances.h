// The portable backward kernels in this build. CMake generates the definitions from
// instances.cu.in.
#pragma once

#include "kernels/instance.h"

namespace fmha::sm80_backward {

const Instances& float16_instances();
const Instances& bfloat16_instances();

}  // namespace fmha::sm80_backward
