// The registry of kernel families, and the dispatch of a call to the first that serves it.
#include "runtime/registry.h"

#include <climits>
#include <optional>
#include <string>

#include "core/dispatch/forward_choice.h"
#include "core/dispatch/sm80_backward_choice.h"
#include "kernels/short/instances.h"
#include "kernels/sm80/backward/instances.h"
#include "kernels/sm80/forward/instances.h"
#include "kernels/sm90/backward/instances.h"
#include "kernels/sm90/forward/instances.h"
#include "kernels/sm90/wide_backward/instances.h"
#include "runtime/backward_steps.h"
#include "runtime/float16_copies.h"
#include "runtime/forward_steps.h"
#include "runtime/launches.h"
#include "runtime/score_function.h"
#include "runtime/serving_step.h"
#include "runtime/short_attention.h"
#include "runtime/sm_margin.h"

namespace fmha {
namespace {

constexpr Range kHopper = {90, 91}, kAnyGpu = {80, INT_MAX};

const Variant* first(const ForwardProblem&, const std::vector<const Variant*>& candidates, int) {
  return candidates.front();
}

// A call goes to the first family that has a kernel for it.

constexpr Family<ForwardProblem> kForwardFamilies[] = {
    {"sm90_forward", "sm90/forward", kHopper, sm90_forward::float16_instances,
     sm90_forward::bfloat16_instances, choose_sm90_forward, launch_sm90_forward},
    {"portable_forward", "sm80/forward", kAnyGpu, sm80_forward::float16_instances,
     sm80_forward::bfloat16_instances, choose_sm80_forward, launch_sm80_forward},
};

constexpr Family<BackwardProblem> kBackwardFamilies[] = {
    {"sm90_backward", "sm90/backward", kHopper, sm90_backward::float16_instances,
     sm90_backward::bfloat16_instances, first, launch_sm90_backward},
    {"sm90_wide_backward", "sm90/wide_backward", kHopper, sm90_wide_backward::float16_instances,
     sm90_wide_backward::bfloat16_instances, first, launch_sm90_wide_backward},
    {"portable_backward", "sm80/backward", kAnyGpu, sm80_backward::float16_instances,
     sm80_backward::bfloat16_instances, choose_sm80_backward, launch_sm80_backward,
     sm80_dk_kernel_after},
};

std::string names_of(Features features) {
  std::string names;
  for (size_t bit = 0; bit < std::size(kFeatureNames); ++bit) {
    if (features >> bit & 1) names.append(names.empty() ? "" : ", ").append(kFeatureNames[bit]);
  }
  return names;
}

// `lacking` is what the nearest kernel does not support.
Status refusal(const char* pass, const ForwardProblem& problem, Features wanted, Features lacking) {
  const Features rest = wanted & ~lacking;
  return unsupported(
      "no ", pass, " kernel ", lacking ? "supports " + names_of(lacking) : "was built",
      " for head sizes ", problem.head_size, " and ", problem.value_size,
      rest ? " with " + names_of(rest) : "",
      "; pass implementation='xla', or build without JAX_FMHA_VARIANTS if it was set");
}

template <class Problem>
Status find_kernels(const Family<Problem>& family, const Instance& chosen, const Problem& problem,
                    const Device& device, Kernels* kernels) {
  kernels->first = chosen;
  FMHA_RETURN_IF_FAILED(compile_in(problem, family.folder, device, &kernels->first));
  const Instance* const follower =
      family.follower_of ? family.follower_of(problem, chosen) : nullptr;
  if (!follower) return {};
  kernels->follower = *follower;
  return compile_in(problem, family.folder, device, &kernels->follower);
}

template <class Families, class Problem>
Status dispatch(const char* pass, const Families& families, const Problem& problem,
                const ForwardProblem& forward, std::optional<cudaStream_t> stream) {
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device, forward.sm_margin));
  const Features wanted = features_of(problem);
  Features lacking = 0;
  for (const auto& family : families) {
    if (!family.architectures.contains(device.capability)) continue;
    if (device.uses_portable_kernels && family.architectures.end != kAnyGpu.end) continue;
    const Instances& instances = family.instances(forward.input_type);
    std::vector<const Variant*> candidates;
    for (const Instance& instance : instances) {
      if (instance.min_sm_shared_bytes > device.shared_bytes) continue;
      const Variant& variant = *instance.variant;
      const Features missing = wanted & ~variant.support.supported;
      if (!variant.serves(forward, wanted & ~missing)) continue;
      if (!missing) {
        candidates.push_back(&variant);
      } else if (!lacking || __builtin_popcount(missing) < __builtin_popcount(lacking)) {
        lacking = missing;
      }
    }
    if (candidates.empty()) continue;
    const Variant* const chosen = family.choose(forward, candidates, device.num_sms);
    for (const Instance& instance : instances) {
      if (instance.variant != chosen) continue;
      Kernels kernels;
      FMHA_RETURN_IF_FAILED(find_kernels(family, instance, problem, device, &kernels));
      return stream ? family.launch(problem, kernels, device, *stream) : Status{};
    }
  }
  return refusal(pass, forward, wanted, lacking);
}

// Also those that JAX_FMHA_KERNELS rules out, since it may change between calls.
template <class Families>
Images with_images_of(const Families& families, DataType type, const Device& device,
                      Images images) {
  if (device.capability >= 90) images.push_back(placeholder_image(device));
  for (const auto& family : families) {
    if (!family.architectures.contains(device.capability)) continue;
    for (const Instance& instance : family.instances(type)) {
      if (instance.image.function)
        images.insert(images.end(), {instance.image, instance.inference_image});
    }
  }
  return images;
}

Status dispatch(const ForwardProblem& problem, std::optional<cudaStream_t> stream) {
  return dispatch("forward", kForwardFamilies, problem, problem, stream);
}

Status dispatch(const BackwardProblem& problem, std::optional<cudaStream_t> stream) {
  // The slopes' gradient is a pass of its own, since the others have no registers for its sums.
  BackwardProblem pass = problem;
  if (pass.slope_terms) {
    FMHA_RETURN_IF_FAILED(dispatch("backward", kBackwardFamilies, pass, pass.forward, stream));
    pass.slope_terms = nullptr;
  }
  return dispatch("backward", kBackwardFamilies, pass, pass.forward, stream);
}

// Without a stream, it stops once the kernels are ready.
template <class Problem>
Status run_passes(const Problem& problem, const ForwardProblem& forward,
                  std::optional<cudaStream_t> stream) {
  if (forward.is_short) return stream ? launch_short(problem, *stream) : Status{};
  if (!forward.float16_scratch) return dispatch(problem, stream);
  if (stream) FMHA_RETURN_IF_FAILED(make_float16_copies(problem, *stream));
  const auto [in_float16, in_tf32] = passes_of(problem);
  FMHA_RETURN_IF_FAILED(dispatch(in_float16, stream));
  return dispatch(in_tf32, stream);
}

// A float32 call works in float16.
Images with_images_for(DataType type,
                       std::initializer_list<short_attention::FindImage> short_images,
                       Images images) {
  const auto add_short = [&](DataType own) {
    for (const auto find : short_images)
      images.insert(images.end(), {find(own, false), find(own, true)});
  };
  add_short(type);
  if (type != DataType::kFloat16) return images;
  add_short(DataType::kFloat32);
  for (const KernelImage& image : float16_copy_images()) images.push_back(image);
  return images;
}

}  // namespace

Status launch_forward(const ForwardCall& call, cudaStream_t stream) {
  const ForwardProblem& problem = call.problem;
  if (problem.is_paged()) FMHA_RETURN_IF_FAILED(launch_serving_step(call, stream));
  if (call.step.decodes_all) return {};
  if (float* const values = problem.max_logits.values) {
    const size_t bytes = sizeof(float) * problem.batch * problem.query_heads;
    FMHA_RETURN_IF_FAILED(check_cuda(
        cudaMemsetAsync(values, uint8_t(MaxLogits::kNone), bytes, stream), "clear the max logits"));
  }
  return run_passes(problem, problem, stream);
}

Status launch_backward(const BackwardProblem& problem, cudaStream_t stream) {
  FMHA_RETURN_IF_FAILED(clear_option_gradients(problem, stream));
  return run_passes(problem, problem.forward, stream);
}

Status load_function_kernels(const ForwardCall& call) {
  return run_passes(call.problem, call.problem, std::nullopt);
}

Status load_function_kernels(const BackwardProblem& problem) {
  return run_passes(problem, problem.forward, std::nullopt);
}

Images forward_images(DataType type, const Device& device) {
  return with_images_of(
      kForwardFamilies, type, device,
      with_images_for(type, {short_attention::forward_image, short_attention::tangent_image},
                      with_serving_images(device, forward_step_images())));
}

Images backward_images(DataType type, const Device& device) {
  return with_images_of(
      kBackwardFamilies, type, device,
      with_images_for(type, {short_attention::backward_image}, backward_step_images(type)));
}

KernelNames attention_kernel_names() {
  KernelNames names;
  const auto add = [&](const auto& family) {
    std::vector<std::string>& variants = names[family.name];
    for (const Instance& instance : family.float16()) variants.push_back(instance.variant->name);
  };
  for (const auto& family : kForwardFamilies) add(family);
  for (const auto& family : kBackwardFamilies) add(family);
  return names;
}

}  // namespace fmha
