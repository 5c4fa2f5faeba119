// The registry of kernel families, and how a call finds its kernel.
//
// A new family is a folder in kernels/, a table in core/dispatch/, and an entry in registry.cc.
#pragma once

#include <vector>

#include "kernels/instance.h"
#include "runtime/device.h"

namespace fmha {

template <class Problem>
struct Family {
  const char* name;
  Range architectures;  // Compute capabilities, such as 86 for 8.6.
  const Instances& (*float16)(), &(*bfloat16)();
  // Gets the variants that serve the problem, at least one. Null leaves it to the next family.
  const Variant* (*choose)(const ForwardProblem&, const std::vector<const Variant*>&, int num_sms);
  Status (*launch)(Problem, const Instance&, const Device&, cudaStream_t);

  const Instances& instances(DataType type) const {
    return type == DataType::kFloat16 ? float16() : bfloat16();
  }
};

// Each is in its family's file, such as sm90_forward.cc.
Status launch_sm90_forward(ForwardProblem, const Instance&, const Device&, cudaStream_t);
Status launch_sm80_forward(ForwardProblem, const Instance&, const Device&, cudaStream_t);
Status launch_sm90_backward(BackwardProblem, const Instance&, const Device&, cudaStream_t);
Status launch_sm80_backward(BackwardProblem, const Instance&, const Device&, cudaStream_t);

}  // namespace fmha
