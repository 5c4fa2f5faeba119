// Launches the kernel that merges attention states.
#include "kernels/merge/instances.h"
#include "runtime/device.h"
#include "runtime/launches.h"

namespace fmha {

Status launch_merge(const MergeProblem& problem, cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const merge::Params params = {problem, plan_merge(problem, device.num_sms)};
  const dim3 grid(params.plan.row_ctas, params.plan.column_ctas);
  return launch(merge::image_for(problem.part_type, params.plan), grid, &params, stream);
}

Images merge_images(DataType, const Device&) { return merge::all_images(); }

}  // namespace fmha
