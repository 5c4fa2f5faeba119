// The kernel that keeps a persistent grid off the SM margin, on GPUs with clusters.
#pragma once

#include "kernels/kernel_image.h"

namespace fmha::placeholder {

inline constexpr int kClusterSize = 4;  // NCCL's.

// With `shared_bytes`, each CTA must fill its SM.
KernelImage image(size_t shared_bytes);

}  // namespace fmha::placeholder
