// What CUTLASS's wrappers of instructions use of the rest of CUTLASS.
#pragma once

#include <cutlass/detail/helper_macros.hpp>

#include "runtime/nvrtc/stand_ins/standard.h"

#define CUDA_STD_HEADER(header) <cuda/std/header>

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
// It needs that one first.
#include <cute/arch/copy_sm90.hpp>

// Under NVRTC, CUTLASS has a type of its own for this. The alignment is that of cuda.h.
struct alignas(128) CUtensorMap : cute::TmaDescriptor {};
