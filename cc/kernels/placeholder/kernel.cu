// Holds whole SMs while the next kernel's CTAs are placed, and then frees them.
//
// A cluster needs SMs of one GPC, but a grid that is merely smaller leaves a few in each. So this
// kernel is launched in clusters, and leaves a gap that fits a collective's.
#include "arch/dependent_launch.cuh"
#include "kernels/placeholder/instances.h"

namespace fmha::placeholder {
namespace {

__global__ void hold_sms() {
  constexpr int kMicroseconds = 32;  // The host may launch the next kernel only now.
  allow_next_kernel();
  for (int count = 0; count < kMicroseconds; ++count) __nanosleep(1000);
}

}  // namespace

KernelImage image(size_t shared_bytes) {
  return {reinterpret_cast<const void*>(hold_sms), kWarpSize, shared_bytes};
}

}  // namespace fmha::placeholder
