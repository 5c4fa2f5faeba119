// Launches the append and decode kernels, so that they overlap.
#include "runtime/serving_step.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/append/instances.h"
#include "kernels/decode/instances.h"

namespace fmha {
namespace {

int tune(const char* name, int absent) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : absent;
}

const decode::Instance& decode_kernel_for(const ForwardProblem& problem, const Device& device) {
  const auto& all =
      device.runs_hopper_kernels() ? decode::hopper_instances() : decode::portable_instances();
  return *std::find_if(all.begin(), all.end(), [&](const decode::Instance& kernel) {
    return kernel.is_mla == problem.is_mla && kernel.cache_bytes == bytes_of(problem.key_type) &&
           problem.head_size <= kernel.head_size && problem.value_size <= kernel.value_size;
  });
}

// Unless all tiles are short, and have a CTA each.
bool may_split(const ForwardProblem& problem, const decode::Instance& kernel, int num_ctas) {
  const int64_t keys = min<int64_t>(
      problem.keys, problem.window.left + min(problem.queries, problem.max_decode_queries));
  return keys > (problem.reproducible ? DecodeScratch::kMinFixedKeys : kernel.max_unsplit_keys) ||
         int64_t{problem.sequence_count()} * problem.key_heads > num_ctas;
}

// Without tokens, it only clears the counters.
Status launch_append(const ForwardCall& call, int* counters, const Device& device,
                     cudaStream_t stream) {
  const auto& [problem, step] = call;
  append::Params params = {problem, step, counters, DecodeScratch::kMaxCtas};
  const int size = max(problem.head_size, problem.value_size);
  while (params.lane_bits < 5 && append::kChunkColumns << params.lane_bits < size)
    ++params.lane_bits;
  params.query_rows = step.rotary.size > 0 ? problem.query_heads : 0;
  params.rows = params.query_rows + 2 * problem.key_heads;

  // Each CTA looks its token's place up, so a long prompt has one for each token.
  const int tokens = problem.batch * problem.queries,
            rows_at_once = append::kThreads >> params.lane_bits;
  const int shares = ceil_div(8 * device.num_sms, tokens);
  params.cta_rows = ceil_div(params.rows, shares * rows_at_once) * rows_at_once;
  const dim3 grid = step.appends() ? dim3(tokens, ceil_div(params.rows, params.cta_rows)) : dim3(1);
  // An SM runs two kernels at once only if they divide its L1 and shared memory alike.
  if (tune("T_CARVE", 1))
    FMHA_RETURN_IF_FAILED(
        check_cuda(cudaFuncSetAttribute(append::image().function,
                                        cudaFuncAttributePreferredSharedMemoryCarveout,
                                        cudaSharedmemCarveoutMaxShared),
                   "reserve shared memory"));
  return launch(append::image(), grid, &params, stream);
}

}  // namespace

Status launch_serving_step(const ForwardCall& call, cudaStream_t stream) {
  const auto& [problem, step] = call;
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  for (const auto& [target, source, bytes] : step.copies) {
    if (bytes > 0)
      FMHA_RETURN_IF_FAILED(check_cuda(
          cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream), "copy a pool"));
  }
  if (problem.max_decode_queries == 0)
    return step.appends() ? launch_append(call, nullptr, device, stream) : Status{};

  const decode::Instance& kernel = decode_kernel_for(problem, device);
  const decode::Params params = {
      problem,
      step,
      DecodeScratch::of(step.scratch, step.scratch_words, problem.value_size),
      {tune("T_H", -1), tune("T_1", 0), tune("T_2", 0), tune("T_3", 0)}};
  const int num_ctas = tune("T_CTAS", min(device.num_sms, DecodeScratch::kMaxCtas));
  const bool follows = step.appends() || may_split(problem, kernel, num_ctas);
  if (follows) FMHA_RETURN_IF_FAILED(launch_append(call, params.scratch.counters, device, stream));
  return launch(kernel.image, num_ctas, &params, stream,
                follows && device.runs_hopper_kernels() && tune("T_PDL", 1));
}

Images with_serving_images(const Device& device, Images images) {
  images.push_back(append::image());
  for (const decode::Instance& kernel : decode::portable_instances())
    images.push_back(kernel.image);
  if (device.capability == 90) {
    for (const decode::Instance& kernel : decode::hopper_instances())
      images.push_back(kernel.image);
  }
  return images;
}

}  // namespace fmha
