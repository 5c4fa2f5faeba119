// The CUDA runtime's calls, and those through which nvcc's objects register their kernels.
#include <cuda_runtime_api.h>

#include <cstring>
#include <list>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/launch.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/stand_in/settings.h"
#include "ptx_emulator/stand_in/stream.h"

namespace {

using namespace fmha::emulator;

struct Function {
  const void* image;  // A fat binary, or the PTX of a kernel that was compiled at run time.
  std::string name;
  std::optional<Kernel> kernel;  // Parsed at its first launch.
  bool needs_hopper = false;
  bool is_loaded = false;
  size_t shared_limit = 48 * 1024;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, Function> functions;
  std::list<char> handles;  // Their addresses stand for the kernels of libraries.
  std::set<std::string> launched;
};

// Kernels register themselves while static objects are still being constructed.
Registry& registry() {
  static Registry instance;
  return instance;
}

thread_local std::string last_fault;

template <class Action>
cudaError_t catching_faults(Action action) {
  try {
    action();
    return cudaSuccess;
  } catch (const std::exception& fault) {
    last_fault = text_of("the emulator found: ", fault.what());
    return cudaErrorLaunchFailure;
  }
}

// A fat binary has its size in its second eight bytes, and holds the PTX as a C string.
std::string_view ptx_in(const void* image) {
  constexpr uint32_t kFatBinaryMark = 0xba55ed50;
  const auto* const start = static_cast<const char*>(image);
  if (read_as<uint32_t>(start) != kFatBinaryMark) return start;
  const std::string_view contents(start + 16, read_as<uint64_t>(start + 8));
  const size_t first = contents.find(".version ");
  if (first == contents.npos) fail("the kernel was compiled without uncompressed PTX");
  return contents.substr(first, contents.find('\0', first) - first);
}

const Kernel& kernel_for(const void* address, size_t shared_bytes) {
  const std::lock_guard lock(registry().mutex);
  Function& function = registry().functions.at(address);
  if (!function.kernel) {
    const std::string_view ptx = ptx_in(function.image);
    function.kernel = load_kernel(ptx, function.name);
    function.needs_hopper = ptx.find(".target sm_90a") != ptx.npos;
  }
  if (fmha::testing::emulator_settings.capability != 90 && function.needs_hopper) {
    fail(function.kernel->name, " runs only on Hopper");
  }
  if (!function.is_loaded) fail(function.kernel->name, " was not loaded before its launch");
  if (shared_bytes > function.shared_limit) {
    fail(function.kernel->name, " has not reserved ", shared_bytes, " bytes of shared memory");
  }
  // A GPU refuses such a limit, however little the launch asks for.
  const size_t most = fmha::testing::emulator_settings.shared_bytes();
  if (function.kernel->dynamic_shared_start + function.shared_limit > most) {
    fail(function.kernel->name, " has reserved more shared memory than a CTA may have");
  }
  registry().launched.insert(function.name);
  return *function.kernel;
}

}  // namespace

std::vector<std::string> fmha::testing::take_launches() {
  const std::lock_guard lock(registry().mutex);
  const auto names = std::exchange(registry().launched, {});
  return {names.begin(), names.end()};
}

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  // The wrapper has a magic number and a version before its pointer.
  return static_cast<void**>(wrapper) + 1;
}

void __cudaRegisterFunction(void** fat_binary, const char* address, char*, const char* name, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  registry().functions[address] = {*fat_binary, name};
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

// nvcc's stubs for launches with <<< >>> refer to these, but nothing calls the stubs.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) {
  return cudaErrorNotSupported;
}
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}

const char* cudaGetErrorString(cudaError_t) { return last_fault.c_str(); }

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = fmha::testing::emulator_settings.capability;  // Each kind of GPU is another device.
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const Settings& settings = fmha::testing::emulator_settings;
  return catching_faults([&] {
    if (attribute == cudaDevAttrComputeCapabilityMajor) {
      *value = settings.capability / 10;
    } else if (attribute == cudaDevAttrComputeCapabilityMinor) {
      *value = settings.capability % 10;
    } else if (attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor) {
      *value = settings.shared_bytes();
    } else if (attribute == cudaDevAttrMultiProcessorCount) {
      *value = settings.num_sms;
    } else {
      fail("unknown device attribute ", attribute);
    }
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return catching_faults([&] {
    if (std::strcmp(name, "cuTensorMapEncodeTiled") != 0) fail("unknown driver function ", name);
    *function = reinterpret_cast<void*>(fmha::testing::encode_tiled);
  });
}

// A library is its PTX, which the caller keeps.
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  *library = static_cast<cudaLibrary_t>(const_cast<void*>(code));
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  const std::lock_guard lock(registry().mutex);
  *kernel = reinterpret_cast<cudaKernel_t>(&registry().handles.emplace_back());
  registry().functions[*kernel] = {library, name};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* address) {
  const std::lock_guard lock(registry().mutex);
  registry().functions.at(address).is_loaded = true;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* address, cudaFuncAttribute attribute, int value) {
  return catching_faults([&] {
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
      fail("unknown function attribute ", attribute);
    }
    const std::lock_guard lock(registry().mutex);
    registry().functions.at(address).shared_limit = value;
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return catching_faults([&] {
    const auto address = reinterpret_cast<uint64_t>(data);
    std::memset(stream->memory.locate(address, bytes, Access::kWrite), value, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return catching_faults([&] {
    std::memcpy(stream->memory.locate(reinterpret_cast<uint64_t>(target), bytes, Access::kWrite),
                stream->memory.locate(reinterpret_cast<uint64_t>(source), bytes, Access::kRead),
                bytes);
  });
}

cudaError_t cudaLaunchKernel(const void* address, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return catching_faults([&] {
    const Kernel& kernel = kernel_for(address, shared_bytes);
    std::vector<uint8_t> parameters(kernel.parameter_bytes);
    for (const auto& [offset, bytes] : kernel.parameters) {
      std::memcpy(&parameters[offset], *arguments++, bytes);
    }
    run({kernel,
         {blocks.x, blocks.y, blocks.z},
         {threads.x, threads.y, threads.z},
         static_cast<uint32_t>(shared_bytes),
         std::move(parameters),
         stream->memory,
         fmha::testing::emulator_settings});
  });
}

// A launch ends before the next begins, so allowing them to overlap changes nothing. No kernel
// works together with the rest of its cluster.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* address,
                                void** arguments) {
  for (unsigned index = 0; index < launch->numAttrs; ++index) {
    const cudaLaunchAttributeID attribute = launch->attrs[index].id;
    if (attribute == cudaLaunchAttributeProgrammaticStreamSerialization) continue;
    if (attribute == cudaLaunchAttributeClusterDimension) continue;
    return catching_faults([&] { fail("unknown launch attribute ", attribute); });
  }
  return cudaLaunchKernel(address, launch->gridDim, launch->blockDim, arguments,
                          launch->dynamicSmemBytes, launch->stream);
}

}  // extern "C"
