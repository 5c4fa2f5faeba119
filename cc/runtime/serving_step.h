// The launches that come first in a paged call: the append kernel, and the decode kernel.
#pragma once

#include "core/problem/serving_step.h"
#include "runtime/device.h"

namespace fmha {

Status launch_serving_step(const ForwardCall& call, cudaStream_t stream);

Images with_serving_images(const Device& device, Images images);

}  // namespace fmha
