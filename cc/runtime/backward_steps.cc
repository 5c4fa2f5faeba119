// Launches the backward preprocess and postprocess kernels.
#include "runtime/backward_steps.h"

#include "core/problem/score_ops.h"

namespace fmha {
namespace {

Status prepare_rows(const BackwardProblem& problem, int block_m, int block_n, const Device& device,
                    cudaStream_t stream) {
  const ForwardProblem& forward = problem.forward;
  if (problem.ranges.exist()) {
    const int elements = min(forward.batch, device.num_sms);
    const dim3 grid(device.num_sms / elements, elements);
    return launch(prepare::row_ranges_image(), grid, &problem, stream);
  }
  if (!problem.block_bounds.exist()) return {};
  FMHA_RETURN_IF_FAILED(
      clear(problem.block_bounds.hulls, problem.block_bounds.counts(forward), stream));
  const prepare::BlockBoundsParams block_bounds(problem, block_m, block_n);
  return launch(prepare::block_bounds_image(), block_bounds.blocks(), &block_bounds, stream);
}

}  // namespace

Images backward_step_images(DataType type) {
  return {prepare::row_ranges_image(),
          prepare::block_bounds_image(),
          prepare::block_lists_image(),
          prepare::preprocess_image(type, type, 1),
          prepare::preprocess_image(type, type, kMaxHeadSize),
          prepare::preprocess_image(type, DataType::kFloat32, 1),
          prepare::preprocess_image(DataType::kFloat32, DataType::kFloat32, 1),
          prepare::overlapped_preprocess_image(type),
          prepare::postprocess_image(type)};
}

Status clear(void* words, int64_t count, cudaStream_t stream) {
  if (!words) return {};
  return check_cuda(cudaMemsetAsync(words, 0, count * sizeof(uint32_t), stream), "clear scratch");
}

Status clear_option_gradients(const BackwardProblem& problem, cudaStream_t stream) {
  FMHA_RETURN_IF_FAILED(clear(problem.dbias.values, problem.dbias.count, stream));
  if (const ScoreFunction* function = problem.forward.options.function) {
    for (const Region& sums : function->gradient_regions)
      FMHA_RETURN_IF_FAILED(clear(sums.data, sums.bytes / sizeof(uint32_t), stream));
  }
  return {};
}

Status preprocess(const prepare::QBlockParams& params, int block_n, const Device& device,
                  cudaStream_t stream) {
  const BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  FMHA_RETURN_IF_FAILED(
      prepare_rows(problem, params.q_blocks_per_step * kChunkSide, block_n, device, stream));
  if (const PassOverlap& overlap = problem.overlap; overlap.exists()) {
    const int ranges = params.q_blocks / overlap.range_q_blocks;
    FMHA_RETURN_IF_FAILED(clear(problem.scratch.tile_counter, 1 + 2 * ranges, stream));
    return launch(prepare::overlapped_preprocess_image(forward.input_type), overlap.preprocess_sms,
                  &params, stream);
  }
  return launch(prepare::preprocess_image(forward.query_type, forward.out_type, forward.value_size),
                params.q_blocks, &params, stream);
}

Status postprocess(const prepare::QBlockParams& params, cudaStream_t stream, bool overlaps) {
  return launch(prepare::postprocess_image(params.problem.forward.input_type),
                params.postprocess_ctas(), &params, stream, overlaps);
}

}  // namespace fmha
