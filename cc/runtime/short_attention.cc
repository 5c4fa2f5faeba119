// Launches the kernels for many short sequences.
#include "runtime/short_attention.h"

#include "kernels/short/instances.h"

namespace fmha {
namespace {

// `forward` is the problem, or its part.
template <class Problem>
Status launch_tiles(Problem& problem, ForwardProblem& forward, const void* dout, KernelImage image,
                    cudaStream_t stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const Visibility of_element = forward.assumed_visibility();
  const ShortPacking packing(forward, ShortLayout::kGroupRows, 2 * device.num_sms);
  packing.apply(&forward);
  const short_attention::Params<Problem> params = {problem,
                                                   ShortLayout(forward, dout, packing, of_element)};
  const ShortLayout& layout = params.layout;
  if (!short_attention::kSupport.serves(features_of(problem)) ||
      layout.bytes > kPortableSharedBytes)
    return invalid_argument("a short call has options or head sizes that its kernels lack");
  using Pass = short_attention::Pass;
  const Pass pass = dout                     ? Pass::kBackward
                    : forward.tangents.query ? Pass::kTangent
                                             : Pass::kForward;
  const int room = short_attention::warps_per_sm(bytes_of(forward.query_type), pass);
  // With few tiles, spare warps shorten the loads.
  constexpr int kMaxWarps = ShortLayout::kMaxGroups;
  const int warps = layout.tiles <= room / kMaxWarps * device.num_sms ? kMaxWarps : layout.warps();
  image.threads = 32 * warps, image.shared_bytes = layout.bytes;
  int num_ctas = device.resident_ctas(image, room / warps);
  // Then all of a CTA's tiles are of one head, and so mostly have one bias.
  if (forward.options.bias.values && num_ctas >= 8 * forward.key_heads)
    num_ctas -= num_ctas % forward.key_heads;
  return launch(image, min(num_ctas, layout.tiles), &params, stream);
}

}  // namespace

Status launch_short(const ForwardProblem& given, cudaStream_t stream) {
  ForwardProblem problem = given;
  const auto image_for =
      problem.tangents.query ? short_attention::tangent_image : short_attention::forward_image;
  return launch_tiles(problem, problem, nullptr, image_for(problem.query_type), stream);
}

Status launch_short(const BackwardProblem& given, cudaStream_t stream) {
  BackwardProblem problem = given;
  ForwardProblem& forward = problem.forward;
  return launch_tiles(problem, forward, problem.dout,
                      short_attention::backward_image(forward.query_type), stream);
}

}  // namespace fmha
