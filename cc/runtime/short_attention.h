// Launches the kernels for many short sequences.
#pragma once

#include "core/problem/backward_problem.h"
#include "runtime/device.h"

namespace fmha {

Status launch_short(const ForwardProblem& problem, cudaStream_t stream);
Status launch_short(const BackwardProblem& problem, cudaStream_t stream);

}  // namespace fmha
