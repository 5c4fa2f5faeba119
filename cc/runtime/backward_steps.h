// The launches that all backward families share.
#pragma once

#include "kernels/prepare/instances.h"
#include "runtime/device.h"

namespace fmha {

Images backward_step_images(DataType type);

// Does nothing if `words` is null.
Status clear(void* words, int64_t count, cudaStream_t stream);

// Before a backward kernel, whose tiles have `block_n` keys.
Status preprocess(const prepare::QBlockParams& params, int block_n, const Device& device,
                  cudaStream_t stream);

// `overlaps` is as for `launch`.
Status postprocess(const prepare::QBlockParams& params, cudaStream_t stream, bool overlaps = false);

// Those of the bias and of a score function's tables, which kernels add to.
Status clear_option_gradients(const BackwardProblem& problem, cudaStream_t stream);

}  // namespace fmha
