// Runs a kernel's grid to its end.
#pragma once

#include <cstdint>
#include <vector>

#include "ptx_emulator/kernel.h"
#include "ptx_emulator/memory.h"

namespace fmha::emulator {

struct Extent {
  uint32_t x = 1, y = 1, z = 1;

  int64_t count() const { return int64_t{x} * y * z; }
  Extent place_of(int64_t index) const {
    return {uint32_t(index % x), uint32_t(index / x % y), uint32_t(index / x / y)};
  }
};

struct Settings {
  int num_sms = 132;
  // Decides the order of warps, and when copies land.
  uint32_t seed = 0;
  int capability = 90;  // Ten times the compute capability.

  // Of an SM. A CTA may have all but 1 KB of it.
  int shared_bytes() const {
    const int major = capability / 10;
    return 1024 * (major == 9 || major == 10 ? 228 : capability == 80 ? 164 : 100);
  }
};

struct Launch {
  const Kernel& kernel;
  Extent blocks, threads;
  uint32_t shared_bytes;  // The dynamic ones.
  std::vector<uint8_t> parameters;
  const GlobalMemory& memory;
  Settings settings;
};

// Throws a Fault at the kernel's first mistake.
void run(const Launch& launch);

}  // namespace fmha::emulator
