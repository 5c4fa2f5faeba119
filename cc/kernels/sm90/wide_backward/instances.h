// The Hopper backward kernels for head sizes over 256 in this build. CMake generates the
// definitions from instances.cu.in.
#pragma once

#include "kernels/instance.h"

namespace fmha::sm90_wide_backward {

const Instances& float16_instances();
const Instances& bfloat16_instances();

}  // namespace fmha::sm90_wide_backward
