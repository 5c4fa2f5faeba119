// Bounds checks on global memory.
#include "ptx_emulator/memory.h"

#include "ptx_emulator/fault.h"

namespace fmha::emulator {

void GlobalMemory::allow(const void* data, size_t bytes, Access access) {
  buffers_.push_back({reinterpret_cast<uint64_t>(data), bytes, access});
}

uint8_t* GlobalMemory::locate(uint64_t address, size_t bytes, Access access) const {
  for (const Buffer& buffer : buffers_) {
    if (buffer.holds(address, bytes) && access <= buffer.access) {
      return reinterpret_cast<uint8_t*>(address);
    }
  }
  refuse(address, bytes, access);
}

void GlobalMemory::refuse(uint64_t address, size_t bytes, Access access) const {
  std::string places;
  const char* reason = "outside the call's buffers";
  for (const Buffer& buffer : buffers_) {
    if (buffer.holds(address, bytes)) reason = "in a read-only operand";
    places += text_of("\n    ", buffer.access == Access::kRead ? "operand " : "result ",
                      hexadecimal(buffer.start), " to ", hexadecimal(buffer.start + buffer.bytes));
  }
  fail("global ", access == Access::kRead ? "read" : "write", " of ", bytes, " bytes at ",
       hexadecimal(address), ", ", reason, ":", places);
}

}  // namespace fmha::emulator
