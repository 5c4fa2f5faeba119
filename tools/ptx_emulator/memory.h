// PTX's state spaces, and the global memory that a launch may touch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fmha::emulator {

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter, kConstant };
enum class Access { kRead, kWrite };

// Global addresses are the host's. The other spaces have windows above any of those.
inline constexpr int kWindowShift = 60;

inline uint64_t window_of(Space space) {
  return space <= Space::kGlobal ? 0 : static_cast<uint64_t>(space) << kWindowShift;
}

inline Space space_of(uint64_t generic_address) {
  const auto space = static_cast<Space>(generic_address >> kWindowShift);
  return Space::kShared <= space && space <= Space::kConstant ? space : Space::kGlobal;
}

// As on Hopper, the first kibibyte of shared memory is not the kernel's.
inline constexpr size_t kSharedStart = 1024;
// Repeated, it is NaN in every floating type.
inline constexpr uint8_t kGarbage = 0xff;

class GlobalMemory {
 public:
  void allow(const void* data, size_t bytes, Access access);
  // Fails unless all the bytes lie in one buffer that allows the access.
  uint8_t* locate(uint64_t address, size_t bytes, Access access) const;

 private:
  struct Buffer {
    uint64_t start, bytes;
    Access access;

    bool holds(uint64_t address, size_t count) const {
      return count <= bytes && address - start <= bytes - count;
    }
  };

  [[noreturn]] void refuse(uint64_t address, size_t bytes, Access access) const;

  std::vector<Buffer> buffers_;
};

}  // namespace fmha::emulator
