// Chooses and launches the kernels of top-k attention.
#include "kernels/append/instances.h"
#include "kernels/sparse/instances.h"
#include "runtime/launches.h"
#include "runtime/serving_step.h"

namespace fmha {
namespace {

using namespace sparse;

bool runs_latent_kernels(const SparseProblem& problem, const Device& device) {
  // They round P times the scales as it is, for which float16 lacks the range.
  const ForwardProblem& attention = problem.attention;
  const bool needs_range =
      attention.key_scales.is_by_row && attention.input_type == DataType::kFloat16;
  return device.runs_hopper_kernels() && attention.is_mla && problem.resolved && !problem.slopes &&
         !needs_range;
}

// As many as keep one wave of `slots` tiles busy, if each still gets `least` positions.
int splits_for(const SparseProblem& problem, int tile_heads, int slots, int least) {
  const int tiles = SparseScheduler(problem.attention, tile_heads).count();
  return clamp(min(slots / tiles, problem.lists.positions() / least), 1, problem.max_splits);
}

Status launch_helper(const KernelImage& image, int64_t warps, const void* params,
                     cudaStream_t stream, bool overlaps = false) {
  return launch(image, ceil_div<int64_t>(warps, kHelperWarps), params, stream, overlaps);
}

Status resolve_lists(const SparseProblem& problem, cudaStream_t stream) {
  const ForwardParams params = {
      problem, {problem.attention, problem.attention.group_heads}, ResolvedLists::of(problem)};
  return launch(resolve_image(), problem.list_count(), &params, stream);
}

Status launch_dkv(const SparseBackwardProblem& problem, cudaStream_t stream) {
  constexpr int kChunkRows = 4096;  // Beside these, a chunk's atomic adds are few.
  const ForwardProblem& attention = problem.forward.attention;
  const int pairs = clamp(kChunkRows / attention.group_heads, 1, kMaxChunkPairs);
  const int slices = CtaShape(attention).slices, chunks = ceil_div(problem.pairs.count, pairs);
  const int tiles = ceil_div(problem.forward.lists.block_size.value(), kDkvTileKeys);
  const int64_t grid = int64_t{attention.batch} * attention.key_heads * chunks * tiles * slices;
  if (grid > kMaxRows) return invalid_argument("key_indices lists too many pairs");
  const DkvParams params = {problem,
                            pairs,
                            FastDivmod(slices),
                            FastDivmod(tiles),
                            FastDivmod(chunks),
                            FastDivmod(attention.group_heads)};
  return launch(dkv_image(attention.input_type, slices), grid, &params, stream);
}

Status clear_dkv_accum(const SparseBackwardProblem& problem, cudaStream_t stream) {
  const size_t words = problem.accum.row_words;
  return check_cuda(cudaMemsetAsync(problem.accum.words, 0, 4 * words * problem.key_rows(), stream),
                    "clear dK and dV");
}

}  // namespace

Status launch_sparse_forward(const SparseCall& call, cudaStream_t stream) {
  const SparseProblem& problem = call.problem;
  const ForwardProblem& attention = problem.attention;
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  if (attention.is_paged())
    FMHA_RETURN_IF_FAILED(launch_serving_step({attention, call.step}, stream));

  const bool uses_latent_kernel = runs_latent_kernels(problem, device);
  const CtaShape shape(attention);
  const int tile_heads = uses_latent_kernel ? kLatentHeads : shape.heads();
  const DataType type = attention.input_type;
  const bool has_8_bit_cache = is_8_bit(attention.key_type);
  const KernelImage portable = shape.applied_to(forward_image(type, has_8_bit_cache));
  const int slots = uses_latent_kernel
                        ? device.num_sms
                        : device.resident_ctas(portable, kForwardWarpsPerSm / shape.warps());
  const int splits =
      splits_for(problem, tile_heads, slots, uses_latent_kernel ? 2 * kLatentKeys : 64);
  const ForwardParams whole = {
      problem, {attention, tile_heads, splits}, ResolvedLists::of(problem)};
  ForwardParams params = whole;
  if (ForwardProblem& own = params.problem.attention; splits > 1) {
    const Partials partials = Partials::of(problem, splits);
    own.out = partials.out, own.lse = partials.lse, own.lse_low = partials.lse_low;
    own.out_type = DataType::kFloat32;
  }

  if (uses_latent_kernel) {
    const LatentPass pass = has_8_bit_cache                ? LatentPass::k8BitCache
                            : attention.sums_rounded_probs ? LatentPass::kTraining
                                                           : LatentPass::kInference;
    FMHA_RETURN_IF_FAILED(resolve_lists(problem, stream));
    // PDL gains about a microsecond, but over many waves it costs 2%.
    const int tiles = params.scheduler.count();
    FMHA_RETURN_IF_FAILED(launch(latent_forward_image(type, pass), min(tiles, slots), &params,
                                 stream, tiles <= slots));
  } else {
    FMHA_RETURN_IF_FAILED(launch(portable, params.scheduler.count(), &params, stream));
  }
  if (splits == 1) return {};
  return launch_helper(combine_image(),
                       problem.rows() * ceil_div(attention.value_size, kSliceColumns), &whole,
                       stream, device.runs_hopper_kernels());
}

Status launch_sparse_backward(const SparseBackwardProblem& given, cudaStream_t stream) {
  const ForwardProblem& attention = given.forward.attention;
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const DataType type = attention.input_type;
  const bool uses_latent_kernel = runs_latent_kernels(given.forward, device);
  HelperParams helper = {given, !uses_latent_kernel};
  FMHA_RETURN_IF_FAILED(clear_dkv_accum(given, stream));
  FMHA_RETURN_IF_FAILED(launch_helper(preprocess_image(type),
                                      ceil_div<int64_t>(given.forward.rows(), kTeamHeads), &helper,
                                      stream));

  const CtaShape shape(attention);
  BackwardParams params = {given,
                           {attention, uses_latent_kernel ? kLatentHeads : shape.heads()},
                           ResolvedLists::of(given.forward)};
  const KernelImage image =
      uses_latent_kernel ? latent_backward_image(type) : shape.applied_to(backward_image(type));
  const auto go_through_lists = [&] {
    return launch(image, params.scheduler.count(), &params, stream);
  };
  if (uses_latent_kernel) FMHA_RETURN_IF_FAILED(resolve_lists(given.forward, stream));
  if (given.pairs.blocks) FMHA_RETURN_IF_FAILED(go_through_lists());
  const auto add_to_keys = [&](DkvAccum::Mode mode) {
    helper.problem.accum.mode = params.problem.accum.mode = mode;
    return given.pairs.blocks ? launch_dkv(params.problem, stream) : go_through_lists();
  };
  if (attention.reproducible) FMHA_RETURN_IF_FAILED(add_to_keys(DkvAccum::Mode::kMeasure));
  FMHA_RETURN_IF_FAILED(
      add_to_keys(attention.reproducible ? DkvAccum::Mode::kAddIntegers : DkvAccum::Mode::kAdd));
  return launch_helper(postprocess_image(), given.key_rows(), &helper, stream);
}

Images sparse_forward_images(DataType type, const Device& device) {
  Images images = {append::image(), forward_image(type, false), forward_image(type, true),
                   resolve_image(), combine_image()};
  if (device.capability != 90) return images;
  for (const auto pass : {LatentPass::kInference, LatentPass::kTraining, LatentPass::k8BitCache})
    images.push_back(latent_forward_image(type, pass));
  return images;
}

Images sparse_backward_images(DataType type, const Device& device) {
  Images images = {preprocess_image(type), backward_image(type), dkv_image(type, 1),
                   dkv_image(type, 2),     resolve_image(),      postprocess_image()};
  if (device.capability == 90) images.push_back(latent_backward_image(type));
  return images;
}

}  // namespace fmha
