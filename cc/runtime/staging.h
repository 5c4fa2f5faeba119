// Copies of the buffers that the kernels cannot use where they lie.
//
// XLA passes a slice of a larger array by its address. That need not be a multiple of the 16 bytes
// that the kernels move at a time, and a result may lie on an operand that is still to be read.
#pragma once

#include <cuda_runtime_api.h>

#include <utility>
#include <vector>

#include "core/region.h"
#include "core/status.h"

namespace fmha {

// Nearly always it finds nothing to copy, and makes no CUDA call.
class Staging {
 public:
  explicit Staging(cudaStream_t stream) : stream_(stream) {}
  Staging(const Staging&) = delete;
  ~Staging();

  // Points the regions that need it at copies. The last `in_place` results may be operands.
  Status begin(std::vector<Region>* operands, std::vector<Region>* results, int in_place);
  // After the kernels: moves the results to where they belong.
  Status end();

 private:
  Status allocate(size_t bytes, char** memory);

  const cudaStream_t stream_;
  std::vector<std::pair<Region, void*>> staged_results_;  // Each with its copy.
  void* to_free_ = nullptr;
};

}  // namespace fmha
