// The swizzled shared-memory layout that TMA writes and the tensor cores read.
#pragma once

#include <cute/arch/util.hpp>

#include "arch/warp.cuh"
#include "core/swizzle_atom.h"

namespace fmha {

// A matrix of 16-bit elements, as swizzle atoms of 64 columns side by side. Within an atom's row,
// the 16-byte chunks are permuted by the row's low bits (the 128-byte swizzle), against bank
// conflicts.
template <int kRowCount, int kColumnCount>
struct alignas(1024) SmemTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kAtoms = (kColumns + SwizzleAtom::kColumns - 1) / SwizzleAtom::kColumns;
  static constexpr int kRowChunks = SwizzleAtom::kRowBytes / sizeof(uint4);
  static constexpr int kAtomBytes = kRows * SwizzleAtom::kRowBytes;
  static_assert(kRows % 8 == 0, "The swizzle repeats every eight rows.");

  uint4 chunks[kAtoms][kRows][kRowChunks];

  // The eight elements from `column`, a multiple of eight.
  FMHA_DEVICE uint4& chunk_at(int row, int column) {
    return chunks[column / SwizzleAtom::kColumns][row]
                 [(column % SwizzleAtom::kColumns / 8) ^ (row % 8)];
  }

  // Applies `change` to every chunk of the rows [first_row, end_row), with all lanes of one warp.
  template <class Change>
  FMHA_DEVICE void change_rows(int first_row, int end_row, Change change, int lane = lane_index()) {
#pragma unroll 1
    for (int atom = 0; atom < kAtoms; ++atom) {
#pragma unroll 1
      for (int index = first_row * kRowChunks + lane; index < end_row * kRowChunks;
           index += kWarpSize) {
        change(chunks[atom][index / kRowChunks][index % kRowChunks]);
      }
    }
    __syncwarp();
  }

  FMHA_DEVICE uint32_t address() const { return cute::cast_smem_ptr_to_uint(this); }
};

// A read of shared memory that ptxas does not put off until its use.
FMHA_DEVICE float4 load_now(const float4& source) {
  float4 four;
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(cute::cast_smem_ptr_to_uint(&source)));
  return four;
}

}  // namespace fmha
