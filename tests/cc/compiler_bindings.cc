// Lets tests compile kernels of their own with NVRTC, and run them on the emulator.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "on_cpu.h"
#include "ptx_emulator/stand_in/stream.h"
#include "runtime/nvrtc/compiled_kernel.h"
#include "runtime/nvrtc/compiler.h"

// The emulator runs PTX. As in the build, that of the portable kernels is for 8.0 on every GPU.
std::string fmha::architecture_for(const Device& device) {
  return device.capability == 90 && !device.uses_portable_kernels ? "compute_90a" : "compute_80";
}

namespace fmha::testing {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

void check(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message);
}

// The kernel's only argument starts with a pointer to each array, and has at most 32 KB.
void run_source(const std::string& source, const std::string& kernel,
                const std::vector<nb::ndarray<nb::c_contig, nb::device::cpu>>& arrays, int blocks,
                int threads) {
  CUstream_st stream;
  std::vector<void*> params(4096);
  for (size_t index = 0; index < arrays.size(); ++index) {
    params.at(index) = arrays[index].data();
    stream.memory.allow(params[index], arrays[index].nbytes(), emulator::Access::kWrite);
  }
  const nb::gil_scoped_release unlocked;
  Device device;
  KernelImage image = {nullptr, threads, 0};
  check(current_device(&device));
  check(compiled_kernel(source, kernel, device, &image.function));
  check(launch(image, blocks, params.data(), &stream));
}

// Past the caches, and for any architecture. Gives the size of the code.
size_t compile_source(const std::string& source, const std::string& kernel,
                      const std::string& architecture) {
  Binary binary;
  check(compile({source, kernel, architecture}, &binary));
  return binary.code.size();
}

}  // namespace

void bind_compiler(nb::module_& module) {
  module.def("locate_nvrtc", locate_nvrtc);
  module.def("compile_source", compile_source);
  module.def("run_source", run_source, "source"_a, "kernel"_a, "arrays"_a.noconvert(),
             "blocks"_a = 1, "threads"_a = 32);
}

}  // namespace fmha::testing
