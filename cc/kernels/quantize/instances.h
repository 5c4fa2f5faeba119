// The kernel that quantizes arrays to FP8 or INT8.
#pragma once

#include "core/problem/quantize_problem.h"
#include "kernels/kernel_image.h"

namespace fmha::quantize {

// It takes a CTA for each tile.
KernelImage image_for(DataType input_type, int size);

}  // namespace fmha::quantize
