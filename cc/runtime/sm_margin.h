// Launches a persistent attention kernel so that the SM margin stays free for collectives.
#pragma once

#include "kernels/placeholder/instances.h"
#include "runtime/score_function.h"

namespace fmha {

inline bool needs_placeholder(const Device& device) {
  return device.capability >= 90 && device.sm_margin > 0 &&
         device.sm_margin % placeholder::kClusterSize == 0;
}

inline KernelImage placeholder_image(const Device& device) {
  return placeholder::image(device.shared_bytes - kReservedSharedBytes);
}

// Without the placeholder, a portable kernel fills these SMs too, and then vacates them.
inline int vacated_sms(const Device& device) {
  return needs_placeholder(device) ? 0 : device.sm_margin;
}

inline int portable_ctas(const Device& device, const KernelImage& image, int ctas_per_sm) {
  return device.resident_ctas(image, ctas_per_sm) / device.num_sms *
         (device.num_sms + vacated_sms(device));
}

template <class Params>
Status launch_persistent(const KernelImage& image, int num_ctas, const Params& params,
                         const ScoreOptions& options, const Device& device, cudaStream_t stream,
                         bool overlaps = false) {
  if (needs_placeholder(device)) {
    FMHA_RETURN_IF_FAILED(launch(placeholder_image(device), device.sm_margin, nullptr, stream,
                                 false, placeholder::kClusterSize));
    // The placeholder starts after all earlier kernels and writes nothing. So the kernel need not
    // wait for it, unlike others that start early.
    overlaps = true;
  }
  return launch_with_tables(image, num_ctas, params, options, stream, overlaps);
}

}  // namespace fmha
