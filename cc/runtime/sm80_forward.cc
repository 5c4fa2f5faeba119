// Launches the portable forward kernels.
#include "core/dispatch/sm80_variants.h"
#include "kernels/sm80/forward/params.h"
#include "runtime/forward_steps.h"
#include "runtime/registry.h"

namespace fmha {

Status launch_sm80_forward(ForwardProblem problem, const Kernels& kernels, const Device& device,
                           cudaStream_t stream) {
  const Instance& kernel = kernels.first;
  const auto& variant = static_cast<const Sm80ForwardVariant&>(*kernel.variant);
  problem.is_planned = true;
  problem.pages.box_rows = 1;
  problem.sm_margin = vacated_sms(device);
  const int num_ctas = portable_ctas(device, kernel.image, variant.ctas_per_sm);
  const sm80_forward::Params params = {
      problem, PlannedTileScheduler::of(problem, variant.wg_tiles, variant.block_n, num_ctas,
                                        variant.wg_tile_rows())};
  return launch_with_plan(kernel, params, device, stream, false);
}

}  // namespace fmha
