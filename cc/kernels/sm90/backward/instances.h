// The Hopper backward kernels in this build. CMake generates the definitions from instances.cu.in.
#pragma once

#include "kernels/instance.h"

namespace fmha::sm90_backward {

const Instances& float16_instances();
const Instances& bfloat16_instances();

}  // namespace fmha::sm90_backward
