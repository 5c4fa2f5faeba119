// The emulated GPU, as the running test has configured it.
#pragma once

#include <string>
#include <vector>

#include "ptx_emulator/launch.h"

namespace fmha::testing {

// Tests change it only while no kernel runs.
inline emulator::Settings emulator_settings;

// The kernels launched since the last call, by their mangled names.
std::vector<std::string> take_launches();

}  // namespace fmha::testing
