// Takes the place of handlers.cc where there is no nvcc, and so no kernel to emulate.
#include <stdexcept>

#include "on_cpu.h"
#include "ptx_emulator/stand_in/settings.h"

namespace fmha::testing {

std::vector<std::string> take_launches() { return {}; }

nanobind::dict cpu_handlers() { return {}; }

void bind_compiler(nanobind::module_&) {}

void emulate_plan(const ForwardProblem&, const PlannedTileScheduler&, size_t) {
  throw std::runtime_error("the tests were built without nvcc");
}

}  // namespace fmha::testing
