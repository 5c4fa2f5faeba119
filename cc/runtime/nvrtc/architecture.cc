// A GPU gets machine code, because its driver may be too old for NVRTC's PTX.
#include "runtime/nvrtc/compiled_kernel.h"

namespace fmha {

std::string architecture_for(const Device& device) {
  return "sm_" + std::to_string(device.capability) + (device.capability == 90 ? "a" : "");
}

}  // namespace fmha
