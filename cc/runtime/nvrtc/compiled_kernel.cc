// Finds a kernel in this process, else on disk, else compiles it.
#include "runtime/nvrtc/compiled_kernel.h"

#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "runtime/nvrtc/compiler.h"
#include "runtime/nvrtc/disk_cache.h"

namespace fmha {
namespace {

struct Entry {
  std::mutex mutex;
  Binary binary;  // CUDA reads it again for each device.
  cudaKernel_t handle = nullptr;
  std::set<int> devices;
};

Entry& entry_for(const std::string& architecture, const std::string& kernel,
                 const std::string& source) {
  using Key = std::tuple<std::string, std::string, std::string>;
  static std::mutex mutex;
  // Never destroyed, since XLA's threads may still run while the process exits.
  static auto& entries = *new std::map<Key, Entry, std::less<>>;
  const auto key = std::tie(architecture, kernel, source);
  const std::lock_guard lock(mutex);
  const auto found = entries.find(key);
  return found != entries.end() ? found->second : entries[key];
}

Status find_or_compile(const CompileRequest& request, Binary* binary) {
  std::string key;
  FMHA_RETURN_IF_FAILED(describe(request, &key));
  if (std::optional<Binary> cached = read_cached(key)) {
    *binary = std::move(*cached);
    return {};
  }
  FMHA_RETURN_IF_FAILED(compile(request, binary));
  write_cached(key, *binary);
  return {};
}

Status load_library(const Binary& binary, cudaKernel_t* handle) {
  cudaLibrary_t library;
  FMHA_RETURN_IF_FAILED(check_cuda(
      cudaLibraryLoadData(&library, binary.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "load a compiled kernel"));
  return check_cuda(cudaLibraryGetKernel(handle, library, binary.symbol.c_str()),
                    "find a compiled kernel");
}

}  // namespace

Status compiled_kernel(const std::string& source, const std::string& kernel, const Device& device,
                       const void** function) {
  const std::string architecture = architecture_for(device);
  Entry& entry = entry_for(architecture, kernel, source);
  std::unique_lock lock(entry.mutex);
  if (entry.binary.code.empty()) {
    FMHA_RETURN_IF_FAILED(find_or_compile({source, kernel, architecture}, &entry.binary));
  }
  if (!entry.handle) FMHA_RETURN_IF_FAILED(load_library(entry.binary, &entry.handle));
  *function = entry.handle;
  if (entry.devices.count(device.ordinal)) return {};

  // Without the lock, since one GPU's load must not hold up another GPU.
  lock.unlock();
  cudaFuncAttributes unused;
  FMHA_RETURN_IF_FAILED(check_cuda(cudaFuncGetAttributes(&unused, *function), "load a kernel"));
  lock.lock();
  entry.devices.insert(device.ordinal);
  return {};
}

}  // namespace fmha
