// The headers that kernels compiled at run time may include. cmake/embed_headers.py defines these.
#pragma once

#include <vector>

namespace fmha {

struct Header {
  const char *name, *text;
};

std::vector<Header> embedded_headers();

// Of all their names and texts.
const char* headers_digest();

}  // namespace fmha
