// How the emulator reports a mistake in a kernel, or PTX that it does not know.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace fmha::emulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text_of(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::noinline]] void fail(Parts... parts) {
  throw Fault(text_of(parts...));
}

inline std::string hexadecimal(uint64_t value) { return text_of("0x", std::hex, value); }

}  // namespace fmha::emulator
