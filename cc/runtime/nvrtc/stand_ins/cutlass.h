// What CUTLASS's wrappers of instructions use of the rest of CUTLASS.
#pragma once

#include <cutlass/detail/helper_macros.hpp>

#include "runtime/nvrtc/stand_ins/standard.h"

#define CUDA_STD_HEADER(header) <cuda/std/header>

// NVRTC 13.0 alone has 64-bit pointers into shared memory. It finds the WGMMA descriptors made from
// those too costly to work out again, holds them across the mainloop, and so spills.
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0
__forceinline__ uint32_t unhoisted_shared_address(const void* pointer) {
  uint32_t address = __cvta_generic_to_shared(pointer);
  asm volatile("" : "+r"(address));
  return address;
}
#define __cvta_generic_to_shared unhoisted_shared_address
#endif

namespace cute {

template <int... kValues>
using int_sequence = std::integer_sequence<int, kValues...>;

template <class T, size_t kCount>
struct array {
  T values[kCount];

  const T& operator[](size_t index) const { return values[index]; }
};

struct alignas(16) uint128_t {
  uint64_t low, high;
};

}  // namespace cute

#include <cute/arch/util.hpp>
// This one expects the one above.
#include <cute/arch/copy_sm90.hpp>

// Under NVRTC, CUTLASS has a type of its own for this. The alignment is that of cuda.h.
struct alignas(128) CUtensorMap : cute::TmaDescriptor {};
