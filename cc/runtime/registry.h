// The registry of kernel families, and how a call finds its kernel.
//
// A new family is a folder in kernels/, a table in core/dispatch/, and an entry in registry.cc.
#pragma once

#include <vector>

#include "kernels/instance.h"
#include "runtime/device.h"

namespace fmha {

// Those of one call.
struct Kernels {
  Instance first, follower = {};
};

template <class Problem>
struct Family {
  const char* name;
  const char* folder;   // In kernels/. With an underscore for the slash, it is the namespace.
  Range architectures;  // Compute capabilities, such as 86 for 8.6.
  const Instances& (*float16)(), &(*bfloat16)();
  // Gets the variants that serve the problem, at least one. Null leaves it to the next family.
  const Variant* (*choose)(const ForwardProblem&, const std::vector<const Variant*>&, int num_sms);
  Status (*launch)(Problem, const Kernels&, const Device&, cudaStream_t);
  // If set, it gives the kernel that must run after a chosen one, or null.
  const Instance* (*follower_of)(const Problem&, const Instance&) = nullptr;

  const Instances& instances(DataType type) const {
    return type == DataType::kFloat16 ? float16() : bfloat16();
  }
};

// Each is in its family's file, such as sm90_forward.cc.
Status launch_sm90_forward(ForwardProblem, const Kernels&, const Device&, cudaStream_t);
Status launch_sm80_forward(ForwardProblem, const Kernels&, const Device&, cudaStream_t);
Status launch_sm90_backward(BackwardProblem, const Kernels&, const Device&, cudaStream_t);
Status launch_sm80_backward(BackwardProblem, const Kernels&, const Device&, cudaStream_t);
Status launch_sm90_wide_backward(BackwardProblem, const Kernels&, const Device&, cudaStream_t);
const Instance* sm80_dk_kernel_after(const BackwardProblem&, const Instance&);

}  // namespace fmha
