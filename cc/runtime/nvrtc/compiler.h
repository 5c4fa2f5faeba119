// NVRTC, which is loaded when it is first needed.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"

namespace fmha {

// A kernel's machine code, or its PTX if it was compiled for a virtual architecture.
struct Binary {
  std::string symbol, code;
};

struct CompileRequest {
  std::string source, kernel;
  std::string architecture;  // Such as sm_90a or compute_80.
};

// Says where NVRTC is, before anything is compiled. Otherwise the dynamic loader looks for it, and
// it has to be loaded just to tell its version.
void locate_nvrtc(std::string path, std::string version);

// Everything that shapes the binary.
Status describe(const CompileRequest& request, std::string* description);

Status compile(const CompileRequest& request, Binary* binary);

}  // namespace fmha
