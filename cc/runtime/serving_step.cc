// Launches the append and decode kernels, so that they overlap.
#include "runtime/serving_step.h"

#include <algorithm>

#include "kernels/append/instances.h"
#include "kernels/decode/instances.h"

namespace fmha {
namespace {

const decode::Instance& decode_kernel_for(const ForwardProblem& problem, const Device& device) {
  const auto& all =
      device.runs_hopper_kernels() ? decode::hopper_instances() : decode::portable_instances();
  return *std::find_if(all.begin(), all.end(), [&](const decode::Instance& kernel) {
    return kernel.is_mla == problem.is_mla && kernel.cache_bytes == bytes_of(problem.key_type) &&
           problem.head_size <= kernel.head_size && problem.value_size <= kernel.value_size;
  });
}

// No tile is split if all are short, and have a CTA each.
bool may_split(const ForwardProblem& problem, const decode::Instance& kernel, int num_ctas) {
  const int64_t keys = min<int64_t>(
      problem.keys, problem.window.left + min(problem.queries, problem.max_decode_queries));
  return keys > (problem.reproducible ? DecodeScratch::kMinFixedKeys : kernel.max_unsplit_keys) ||
         int64_t{problem.sequence_count()} * problem.key_heads > num_ctas;
}

append::Prefetch plan_prefetch(const ForwardProblem& problem, const Device& device) {
  // About what DRAM delivers while the decode kernel starts. More would hold up its lookups.
  constexpr int kBytes = 4 << 20, kPartBytes = 16 << 10, kCtas = 64;
  if (!device.runs_hopper_kernels() || problem.key_batch.count > 1 || problem.value_batch.count > 1)
    return {};
  const Pages& pages = problem.pages;
  const int slots = pages.size.value(), heads = problem.key_heads;
  const bool has_value_pool = !problem.is_mla && pages.pool_rows == pages.count * slots * heads;
  const int row_bytes =
      (problem.head_size + has_value_pool * problem.value_size) * bytes_of(problem.key_type);
  const bool has_heads_apart = pages.page_rows < slots * heads;
  const int rows = min(pages.page_rows, max(kPartBytes / row_bytes, 1));
  append::Prefetch plan = {};
  plan.ctas = kCtas;
  plan.cta_parts = clamp(kBytes / (kCtas * rows * row_bytes), 1, append::kThreads);
  plan.sequences = FastDivmod(problem.sequence_count());
  plan.page_parts = FastDivmod(has_heads_apart ? heads : ceil_div(pages.page_rows, rows));
  plan.part_rows = rows;
  plan.part_stride = has_heads_apart ? pages.head_rows : rows;
  plan.page_end = has_heads_apart ? pages.pool_rows : pages.page_rows;
  plan.left = static_cast<int>(min<int64_t>(problem.window.left + 1, kMaxTokens));
  plan.has_value_pool = has_value_pool;
  // The splits of a long sequence should all get the same start.
  const float each =
      1.f * kCtas * plan.cta_parts / plan.page_parts.value() / plan.sequences.value();
  if (each > 1 && pages.table_width > 2 * each) plan.spacing = 1 / each;
  return plan;
}

// Without tokens, it only prepares for the decode kernel, which follows if there are `counters`.
Status launch_append(const ForwardCall& call, int* counters, const Device& device,
                     cudaStream_t stream) {
  const auto& [problem, step] = call;
  append::Params params = {problem, step, counters, DecodeScratch::kMaxCtas,
                           FastDivmod(problem.queries)};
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
  params.shares = FastDivmod(ceil_div(params.rows, params.cta_rows));
  if (counters) params.prefetch = plan_prefetch(problem, device);
  const int grid = max(params.prefetch.ctas + step.appends() * tokens * params.shares.value(), 1);
  // An SM runs two kernels at once only if they divide its L1 and shared memory alike.
  FMHA_RETURN_IF_FAILED(check_cuda(
      cudaFuncSetAttribute(append::image().function, cudaFuncAttributePreferredSharedMemoryCarveout,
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
  const int num_ctas = min(device.num_sms, DecodeScratch::kMaxCtas);
  const DecodeOptions& options = step.options;
  decode::Params params = {problem, step,
                           DecodeScratch::of(step.scratch, step.scratch_words, problem.value_size)};
  params.has_several_pools = problem.key_batch.count > 1 || problem.value_batch.count > 1;
  params.has_factors = options.scales.values || options.sinks.values || step.key_scales.values ||
                       step.value_scales.values;
  params.changes_scores = options.soft_cap > 0 || options.slopes.values;

  // Only a batch with room for billions of keys takes several launches.
  const int64_t sequences = problem.sequence_count(), most = DecodeBatch::max_sequences(problem);
  for (int64_t first = 0; first < sequences; first += most) {
    const bool appends = step.appends() && first == 0,
               follows = appends || may_split(problem, kernel, num_ctas);
    if (follows)
      FMHA_RETURN_IF_FAILED(launch_append(appends ? call : ForwardCall{problem},
                                          params.scratch.counters, device, stream));
    params.batch =
        DecodeBatch::of(problem, {int(first), int(min(first + most, sequences))}, num_ctas);
    FMHA_RETURN_IF_FAILED(
        launch(kernel.image, num_ctas, &params, stream, follows && device.runs_hopper_kernels()));
  }
  return {};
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
