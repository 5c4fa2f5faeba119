// Launches the portable backward kernels.
#include "core/dispatch/backward_choice.h"
#include "core/dispatch/sm80_variants.h"
#include "kernels/sm80/backward/instances.h"
#include "kernels/sm80/backward/params.h"
#include "runtime/backward_steps.h"
#include "runtime/registry.h"
#include "runtime/sm_margin.h"

namespace fmha {
namespace {

constexpr int kBlockM = Sm80BackwardVariant::kBlockM;

const Sm80BackwardVariant& variant_of(const Instance& kernel) {
  return static_cast<const Sm80BackwardVariant&>(*kernel.variant);
}

int resident_ctas(const Instance& kernel, const Device& device) {
  return portable_ctas(device, kernel.image, variant_of(kernel).ctas_per_sm);
}

Status launch_tiles(const BackwardProblem& problem, const Instance& kernel, const Device& device,
                    cudaStream_t stream, int first_column = 0) {
  const int num_ctas = resident_ctas(kernel, device);
  const sm80_backward::Params params = {
      problem, BackwardTileScheduler::of(problem, kBlockM, variant_of(kernel).block_n, num_ctas),
      first_column};
  // Any CTA may land on an SM that it vacates.
  const int grid = vacated_sms(device) ? num_ctas : min(params.scheduler.tile_count, num_ctas);
  return launch_persistent(kernel.image, grid, params, problem.forward.options, device, stream);
}

// Registers may hold only a slice of the gradient's `size` columns.
Status launch_slices(BackwardProblem problem, const Instance& kernel, int size,
                     const Device& device, cudaStream_t stream) {
  const BackwardScratch& scratch = problem.scratch;
  for (int column = 0; column < size; column += variant_of(kernel).slice()) {
    if (column > 0) {
      problem.dbias.values = nullptr, problem.repeats_dlogits = true;
      // The tile counter follows the semaphores.
      FMHA_RETURN_IF_FAILED(
          clear(scratch.dq_semaphore, scratch.tile_counter + 1 - scratch.dq_semaphore, stream));
    }
    FMHA_RETURN_IF_FAILED(launch_tiles(problem, kernel, device, stream, column));
  }
  return {};
}

Status launch_for_slopes(BackwardProblem problem, const Instance& kernel, const Device& device,
                         cudaStream_t stream) {
  const ForwardProblem& forward = problem.forward;
  problem.dbias.values = nullptr;  // So that it takes no dbias tickets.
  const int block_n = variant_of(kernel).block_n;
  problem.splits = choose_splits(problem, kBlockM, block_n, resident_ctas(kernel, device));
  const int64_t rows = int64_t{forward.batch} * forward.queries * forward.query_heads;
  FMHA_RETURN_IF_FAILED(
      clear(problem.slope_terms, rows * sizeof(SlopeTerms) / sizeof(float), stream));
  FMHA_RETURN_IF_FAILED(preprocess({problem, kBlockM, true}, block_n, device, stream));
  return launch_tiles(problem, kernel, device, stream);
}

}  // namespace

// Null unless `first` is for dV alone, or if the other was not built.
const Instance* sm80_dk_kernel_after(const BackwardProblem& problem, const Instance& first) {
  if (variant_of(first).role != Role::kDv) return nullptr;
  const bool is_half = problem.forward.input_type == DataType::kFloat16;
  for (const Instance& kernel :
       is_half ? sm80_backward::float16_instances() : sm80_backward::bfloat16_instances()) {
    const Sm80BackwardVariant& variant = variant_of(kernel);
    if (variant.role == Role::kDk && variant.serves(problem.forward, features_of(problem)))
      return &kernel;
  }
  return nullptr;
}

Status launch_sm80_backward(BackwardProblem problem, const Kernels& kernels, const Device& device,
                            cudaStream_t stream) {
  problem.forward.sm_margin = vacated_sms(device);
  const Instance& kernel = kernels.first;
  const Role role = variant_of(kernel).role;
  if (role == Role::kDslopes) return launch_for_slopes(problem, kernel, device, stream);
  const Instance& last = role == Role::kBoth ? kernel : kernels.follower;
  if (!last.variant || role == Role::kDk) {
    return unsupported("the portable kernel ", kernel.variant->name,
                       " was built without its other half; build without JAX_FMHA_VARIANTS");
  }
  const int block_n = variant_of(kernel).block_n;
  problem.splits = choose_splits(problem, kBlockM, block_n, resident_ctas(last, device));
  problem.clears_dq_accum = true;
  const prepare::QBlockParams q_blocks(problem, kBlockM, true);
  FMHA_RETURN_IF_FAILED(preprocess(q_blocks, block_n, device, stream));
  if (role == Role::kDv) {
    BackwardProblem for_dv = problem;
    for_dv.dbias.values = nullptr;  // Or it would take the other kernel's tickets.
    for_dv.repeats_dlogits = true;
    FMHA_RETURN_IF_FAILED(
        launch_slices(for_dv, kernel, problem.forward.value_size, device, stream));
    FMHA_RETURN_IF_FAILED(clear(problem.scratch.tile_counter, 1, stream));
  }
  FMHA_RETURN_IF_FAILED(launch_slices(problem, last, problem.forward.head_size, device, stream));
  return postprocess(q_blocks, stream);
}

}  // namespace fmha
