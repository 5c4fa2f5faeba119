// Launches the indexer's kernels, for one chunk of query rows after another.
#include "kernels/top_k/instances.h"
#include "runtime/device.h"
#include "runtime/launches.h"

namespace fmha {
namespace {

struct ScoresKernel {
  KernelImage image;
  int group_rows, resident_ctas;
};

ScoresKernel scores_kernel_for(const TopKProblem& problem, const Device& device) {
  using namespace top_k;
  const DataType type = problem.query_type;
  if (device.runs_hopper_kernels() && type == problem.key_type &&
      (type == DataType::kE4m3 || !is_8_bit(type)) && problem.heads <= kHopperColumns &&
      problem.size * bytes_of(type) % 16 == 0) {
    // Where a sequence has rows for only one warpgroup, they all take the same.
    const int rows = kHopperColumns >> padded_head_bits(problem.heads);
    const bool takes_turns = problem.tokens.value() <= int64_t{rows} * problem.sequences;
    return {hopper_scores_image(type), takes_turns ? rows : kHopperWarpgroups * rows,
            device.num_sms};
  }
  // Both 16-bit types hold every 8-bit one exactly.
  const bool is_bfloat16 = type == DataType::kBfloat16 || problem.key_type == DataType::kBfloat16;
  return {portable_scores_image(is_bfloat16 ? DataType::kBfloat16 : DataType::kFloat16),
          TopKChunk::kMaxGroupRows, kPortableCtasPerSm * device.num_sms};
}

}  // namespace

Status launch_top_k(const TopKProblem& problem, cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const auto [image, group_rows, resident_ctas] = scores_kernel_for(problem, device);
  const int chunk_rows = TopKChunk::rows_for(problem, group_rows);
  top_k::Params params = {problem, {{0, 0}, group_rows}};
  TopKChunk& chunk = params.chunk;
  while (chunk.rows.end < problem.rows) {
    chunk.rows = {chunk.rows.end, chunk.rows.end + min(chunk_rows, problem.rows - chunk.rows.end)};
    if (problem.keys > problem.k) {
      const int splits = TopKChunk::splits_for(problem, chunk.groups(), group_rows, resident_ctas);
      chunk.splits = FastDivmod(splits);
      FMHA_RETURN_IF_FAILED(launch(image, dim3(chunk.groups(), splits), &params, stream));
    }
    FMHA_RETURN_IF_FAILED(
        launch(top_k::select_image(problem.keys), chunk.row_count(), &params, stream));
  }
  return {};
}

Images top_k_images(DataType, const Device& device) {
  Images images = {top_k::select_image(1), top_k::portable_scores_image(DataType::kFloat16),
                   top_k::portable_scores_image(DataType::kBfloat16)};
  if (device.capability == 90) {
    for (const DataType type : {DataType::kE4m3, DataType::kFloat16, DataType::kBfloat16})
      images.push_back(top_k::hopper_scores_image(type));
  }
  return images;
}

}  // namespace fmha
