// The files in this folder stand in for the few CUDA calls that jax_fmha makes. Launches run on the
// emulator at once, in the calling thread.
#pragma once

#include <cuda.h>

#include "ptx_emulator/memory.h"

// What a cudaStream_t points at.
struct CUstream_st {
  fmha::emulator::GlobalMemory memory;
};

namespace fmha::testing {

// cuTensorMapEncodeTiled.
decltype(cuTensorMapEncodeTiled) encode_tiled;

}  // namespace fmha::testing
