// Runs a float32 call on the float16 kernels, and then the heads that those leave on the TF32 ones.
#pragma once

#include "core/problem/backward_problem.h"
#include "runtime/device.h"

namespace fmha {

// The two passes of a call with `float16_scratch`.
template <class Problem>
struct Float32Passes {
  Problem in_float16, in_tf32;
};

// These read no buffer's address.
Float32Passes<ForwardProblem> passes_of(const ForwardProblem& problem);
Float32Passes<BackwardProblem> passes_of(const BackwardProblem& problem);

// Before both passes.
Status make_float16_copies(const ForwardProblem& problem, cudaStream_t stream);
Status make_float16_copies(const BackwardProblem& problem, cudaStream_t stream);

Images float16_copy_images();

}  // namespace fmha
