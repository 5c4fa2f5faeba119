// Launches the quantization kernel.
#include "kernels/quantize/instances.h"
#include "runtime/device.h"
#include "runtime/launches.h"

namespace fmha {

Status launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  Device device;  // Only so that a GPU that is too old is refused.
  FMHA_RETURN_IF_FAILED(current_device(&device));
  return launch(quantize::image_for(problem.input_type, problem.size), problem.tile_count(),
                &problem, stream);
}

Images quantize_images(DataType type, const Device&) {
  return {quantize::image_for(type, 64), quantize::image_for(type, 128),
          quantize::image_for(type, 256)};
}

}  // namespace fmha
