// Compiled kernels on disk, shared by all of a user's processes. Neither function can fail: without
// a cache, a kernel is merely compiled again.
#pragma once

#include <optional>
#include <string>

#include "runtime/nvrtc/compiler.h"

namespace fmha {

// Nothing if the entry is absent or damaged.
std::optional<Binary> read_cached(const std::string& key);

void write_cached(const std::string& key, const Binary& binary);

}  // namespace fmha
