// Each operation's entry to the GPU. These only enqueue work: they do not allocate, copy from the
// host or synchronise, so a CUDA graph can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <string>
#include <vector>

#include "core/problem/backward_problem.h"
#include "core/problem/merge_problem.h"
#include "core/problem/quantize_problem.h"
#include "core/problem/serving_step.h"
#include "core/problem/sparse_problem.h"
#include "core/problem/top_k_problem.h"
#include "runtime/device.h"

namespace fmha {

Status launch_forward(const ForwardCall& call, cudaStream_t stream);
Status launch_backward(const BackwardProblem& problem, cudaStream_t stream);
Status launch_sparse_forward(const SparseCall& call, cudaStream_t stream);
Status launch_sparse_backward(const SparseBackwardProblem& problem, cudaStream_t stream);
Status launch_merge(const MergeProblem& problem, cudaStream_t stream);
Status launch_quantize(const QuantizeProblem& problem, cudaStream_t stream);
Status launch_top_k(const TopKProblem& problem, cudaStream_t stream);

// Compiles and loads the kernels of a call with a score function. It reads no buffer's address.
Status load_function_kernels(const ForwardCall& call);
Status load_function_kernels(const BackwardProblem& problem);

// All else that each may launch for a call that works in the 16-bit `type`.
Images forward_images(DataType type, const Device& device);
Images backward_images(DataType type, const Device& device);
Images sparse_forward_images(DataType type, const Device& device);
Images sparse_backward_images(DataType type, const Device& device);
Images merge_images(DataType type, const Device& device);
Images quantize_images(DataType type, const Device& device);
Images top_k_images(DataType type, const Device& device);

// The variants in this build, by family.
using KernelNames = std::map<std::string, std::vector<std::string>>;
KernelNames attention_kernel_names();

}  // namespace fmha
