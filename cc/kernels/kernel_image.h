// What the host needs to launch a compiled kernel, without seeing its source.
#pragma once

#include <cstddef>
#include <vector>

namespace fmha {

struct KernelImage {
  const void* function;
  int threads;
  size_t shared_bytes;
};

using Images = std::vector<KernelImage>;

template <class Params>
KernelImage image_of(void (*kernel)(Params), int threads, size_t shared_bytes = 0) {
  return {reinterpret_cast<const void*>(kernel), threads, shared_bytes};
}

}  // namespace fmha
