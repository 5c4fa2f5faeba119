// Kernels that are compiled at run time. See docs/internals/nvrtc.md.
#pragma once

#include <string>

#include "runtime/device.h"

namespace fmha {

// Gives a KernelImage::function that is loaded on `device`, the current one. `source` may include
// the headers of arch/, core/ and kernels/, and `kernel` is a name expression such as
// "fmha::sm90_forward::attention_forward<Program>". Any thread may call this, and only the first
// call for a kernel on a device takes more than microseconds.
Status compiled_kernel(const std::string& source, const std::string& kernel, const Device& device,
                       const void** function);

// What to compile for, such as sm_90a. Whatever stands in for the CUDA runtime defines its own.
std::string architecture_for(const Device& device);

}  // namespace fmha
