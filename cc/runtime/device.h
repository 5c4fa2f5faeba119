// The current GPU, and launching kernels on it.
#pragma once

#include <cuda_runtime_api.h>

#include "core/data_type.h"
#include "core/integers.h"
#include "core/limits.h"
#include "core/status.h"
#include "kernels/kernel_image.h"

namespace fmha {

struct Device {
  int ordinal;
  int capability;              // Such as 86 for compute capability 8.6.
  int num_sms, sm_margin;      // Those for the kernels, and those left free for collectives.
  int shared_bytes;            // Of one SM.
  bool uses_portable_kernels;  // Even if it has its own: JAX_FMHA_KERNELS.

  // Only those, and the ones built to go with them, may start before the last has ended (PDL).
  bool runs_hopper_kernels() const { return capability == 90 && !uses_portable_kernels; }

  // The CTAs of a kernel that run at once, if registers allow each SM `ctas_per_sm`.
  int resident_ctas(const KernelImage& image, int ctas_per_sm) const {
    return num_sms *
           clamp<int>(shared_bytes / (image.shared_bytes + kReservedSharedBytes), 1, ctas_per_sm);
  }
};

// `action` completes "could not ...".
Status check_cuda(cudaError_t error, const char* action);

// Refuses a GPU that no kernel runs on. JAX_FMHA_SM_MARGIN replaces `sm_margin`.
Status current_device(Device* device, int sm_margin = 0);

// Loads an operation's kernels on the current GPU, unless that has been done. CUDA would otherwise
// do so at each one's first launch, and wait for all running kernels. If one is a collective that
// waits for this GPU, that never ends.
using ListImages = Images (*)(DataType type, const Device& device);
Status load_kernels(ListImages list, DataType type);

// `params` points at the kernel's only argument, if any. One that `overlaps` must follow a kernel
// of the same call: arch/dependent_launch.cuh.
Status launch(const KernelImage& image, dim3 grid, const void* params, cudaStream_t stream,
              bool overlaps = false, unsigned cluster_size = 1);

}  // namespace fmha
