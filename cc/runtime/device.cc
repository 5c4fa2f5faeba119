// Queries the current GPU, and loads and launches kernels on it.
#include "runtime/device.h"

#include "core/limits.h"

#include <charconv>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string_view>
#include <tuple>

namespace fmha {
namespace {

std::string_view setting(const char* name) {
  const char* const value = std::getenv(name);
  return value ? value : "";
}

Status set_sm_margin(int by_default, Device* device) {
  int margin = min(by_default, device->num_sms / 4);  // A slice of a GPU may have few SMs.
  if (const std::string_view text = setting("JAX_FMHA_SM_MARGIN"); !text.empty()) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), margin);
    if (error != std::errc() || *end || !is_below(margin, device->num_sms)) {
      return invalid_argument("JAX_FMHA_SM_MARGIN must be a number from 0 to ", device->num_sms - 1,
                              " on this GPU, but is '", text, "'");
    }
  }
  device->sm_margin = margin, device->num_sms -= margin;
  return {};
}

}  // namespace

Status check_cuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  return internal_error("could not ", action, ": ", cudaGetErrorString(error));
}

Status current_device(Device* device, int sm_margin) {
  FMHA_RETURN_IF_FAILED(check_cuda(cudaGetDevice(&device->ordinal), "find the current GPU"));
  const auto read = [&](cudaDeviceAttr attribute, int* value) {
    return check_cuda(cudaDeviceGetAttribute(value, attribute, device->ordinal), "query the GPU");
  };
  int major, minor;
  FMHA_RETURN_IF_FAILED(read(cudaDevAttrComputeCapabilityMajor, &major));
  FMHA_RETURN_IF_FAILED(read(cudaDevAttrComputeCapabilityMinor, &minor));
  device->capability = 10 * major + minor;
  FMHA_RETURN_IF_FAILED(read(cudaDevAttrMultiProcessorCount, &device->num_sms));
  FMHA_RETURN_IF_FAILED(read(cudaDevAttrMaxSharedMemoryPerMultiprocessor, &device->shared_bytes));
  if (major < 8) {
    return unsupported("the kernels need compute capability 8.0 or later, but this GPU has ", major,
                       ".", minor, "; pass implementation='xla'");
  }
  const std::string_view family = setting("JAX_FMHA_KERNELS");
  if (family != "" && family != "portable") {
    return invalid_argument("JAX_FMHA_KERNELS must be 'portable' or empty, but is '", family, "'");
  }
  device->uses_portable_kernels = !family.empty();
  return set_sm_margin(sm_margin, device);
}

Status load_kernels(ListImages list, DataType type) {
  static std::mutex mutex;
  static std::set<std::tuple<int, ListImages, DataType>> loaded;
  Device device;
  FMHA_RETURN_IF_FAILED(current_device(&device));
  const std::tuple key(device.ordinal, list, type);
  if (const std::lock_guard lock(mutex); loaded.count(key)) return {};

  // Without the lock, since one GPU's load must not hold up another GPU.
  for (const KernelImage& image : list(type, device)) {
    cudaFuncAttributes unused;
    FMHA_RETURN_IF_FAILED(
        check_cuda(cudaFuncGetAttributes(&unused, image.function), "load a kernel"));
  }
  const std::lock_guard lock(mutex);
  loaded.insert(key);
  return {};
}

Status launch(const KernelImage& image, dim3 grid, const void* params, cudaStream_t stream,
              bool overlaps, unsigned cluster_size) {
  // The limit is kept for each GPU. Setting it again costs less than remembering where it was set.
  // Threads that launch a short kernel with different sizes must all set the same.
  if (image.shared_bytes > 0) {
    const int limit = max<int>(image.shared_bytes, kPortableSharedBytes);
    FMHA_RETURN_IF_FAILED(check_cuda(
        cudaFuncSetAttribute(image.function, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "reserve shared memory"));
  }
  void* arguments[] = {const_cast<void*>(params)};
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (overlaps) {
    attributes[count] = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attributes[count++].val.programmaticStreamSerializationAllowed = true;
  }
  if (cluster_size > 1) {
    attributes[count] = {cudaLaunchAttributeClusterDimension};
    attributes[count++].val.clusterDim = {cluster_size, 1, 1};
  }
  const cudaLaunchConfig_t config = {grid,   dim3(image.threads), image.shared_bytes,
                                     stream, attributes,          count};
  return check_cuda(cudaLaunchKernelExC(&config, image.function, arguments), "launch a kernel");
}

}  // namespace fmha
