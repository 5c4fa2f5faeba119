// Launches the kernels for many short sequences.
#include "runtime/short_attention.h"

#include "kernels/short/instances.h"

namespace fmha {
namespace {

using short_attention::FindImage;
using short_attention::Pass;

// `forward` is the problem, or its part.
template <class Problem>
Status launch_tiles(Problem& problem, ForwardProblem& forward, const void* dout, Pass pass,
                    FindImage find_image, cudaStream_t stream) {
  if (!short_attention::kSupport.serves(features_of(problem)))
    return invalid_argument("a short call has options that its kernels lack");
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const Visibility of_element = forward.assumed_visibility();
  const ShortPacking packing(forward, ShortLayout::kGroupRows, 2 * device.num_sms);
  packing.apply(&forward);
  short_attention::Params<Problem> params = {problem,
                                             {forward, dout, packing, of_element, device.num_sms}};
  ShortLayout& layout = params.layout;
  const bool is_chunked = layout.chunk_bytes > 0;
  KernelImage image = find_image(forward.query_type, is_chunked);
  image.shared_bytes = layout.bytes;

  // Where tiles are few or large, the registers that are left go to warps that share their columns.
  const int room = short_attention::warps_per_sm(bytes_of(forward.query_type), pass, is_chunked);
  const int most_ctas = min(device.resident_ctas(image, room), layout.tiles);
  const int warps = clamp(room / ceil_div(most_ctas, device.num_sms), layout.least_warps(),
                          ShortLayout::kMaxGroups);
  layout.share_among(warps);
  image.threads = 32 * warps;
  int num_ctas = device.resident_ctas(image, room / warps);
  // Then all of a CTA's tiles are of one head and block, and so mostly have one mask and bias.
  const int period = forward.key_heads * layout.blocks.value();
  const bool differ = forward.options.bias.values || layout.blocks.value() > 1;
  if (differ && num_ctas / 8 >= period && num_ctas < layout.tiles) num_ctas -= num_ctas % period;
  return launch(image, min(num_ctas, layout.tiles), &params, stream);
}

}  // namespace

Status launch_short(const ForwardProblem& given, cudaStream_t stream) {
  ForwardProblem problem = given;
  return problem.tangents.query ? launch_tiles(problem, problem, nullptr, Pass::kTangent,
                                               short_attention::tangent_image, stream)
                                : launch_tiles(problem, problem, nullptr, Pass::kForward,
                                               short_attention::forward_image, stream);
}

Status launch_short(const BackwardProblem& given, cudaStream_t stream) {
  BackwardProblem problem = given;
  return launch_tiles(problem, problem.forward, problem.dout, Pass::kBackward,
                      short_attention::backward_image, stream);
}

}  // namespace fmha
