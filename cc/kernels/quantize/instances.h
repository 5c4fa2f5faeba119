// The kernel that rounds arrays to 8 bits.
#pragma once

#include "core/problem/quantize_problem.h"
#include "kernels/kernel_image.h"

namespace fmha::quantize {

// It takes a block for each tile.
KernelImage image_for(DataType input_type, int size);

}  // namespace fmha::quantize
