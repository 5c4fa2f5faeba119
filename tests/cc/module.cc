// tests._on_cpu: the kernels on an emulator, and cc/core/ by itself.
#include "on_cpu.h"

namespace fmha::testing {

NB_MODULE(_on_cpu, module) {
  module.def("handlers", cpu_handlers);
  bind_emulator(module);
  bind_compiler(module);
  bind_core(module);
}

}  // namespace fmha::testing
