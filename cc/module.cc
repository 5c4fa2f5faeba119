// jax_fmha._kernels: hands the FFI handlers to Python.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/handlers.h"
#include "runtime/launches.h"
#include "runtime/nvrtc/compiler.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  module.def("handlers", [] {
    nb::dict capsules;
    for (const auto& [name, prepare, execute] : fmha::cuda_targets()) {
      nb::dict stages;
      stages["prepare"] = nb::capsule(prepare), stages["execute"] = nb::capsule(execute);
      capsules[nb::str(name.data(), name.size())] = stages;
    }
    return capsules;
  });
  // As 1000 * major + 10 * minor, of the CUDA that it supports; or 0 without a driver.
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });
  module.def("locate_nvrtc", fmha::locate_nvrtc);
  module.def("kernel_names", [] {
    fmha::KernelNames names = fmha::attention_kernel_names();
    names["merge"] = std::vector<std::string>{"float16", "bfloat16", "float32"};
    names["quantize"] = std::vector<std::string>{"float16", "bfloat16"};
    return names;
  });
}
