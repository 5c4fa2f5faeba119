// Compiles a call's score function into its kernel, and launches such kernels.
#pragma once

#include "core/problem/score_ops.h"
#include "kernels/instance.h"
#include "runtime/device.h"

namespace fmha {

// If the problem has a score function, points `kernel` at code that has it, and that is loaded.
// `folder` is the family's, in kernels/.
Status compile_in(const ForwardProblem& problem, const char* folder, const Device& device,
                  Instance* kernel);
Status compile_in(const BackwardProblem& problem, const char* folder, const Device& device,
                  Instance* kernel);

// Launches an attention kernel, with the tables of any score function after its parameters.
template <class Params>
Status launch_with_tables(const KernelImage& image, dim3 grid, const Params& params,
                          const ScoreOptions& options, cudaStream_t stream, bool overlaps = false) {
  if (!options.function) return launch(image, grid, &params, stream, overlaps);
  const WithTables<Params> both = {params, options.function->tables};
  return launch(image, grid, &both, stream, overlaps);
}

}  // namespace fmha
