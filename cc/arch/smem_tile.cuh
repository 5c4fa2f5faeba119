// The shared-memory layout that TMA writes and the tensor cores read.
#pragma once

#include <cute/arch/util.hpp>

#include "arch/warp.cuh"
#include "core/swizzle_atom.h"

namespace fmha {

// A matrix of 16-bit elements, as panels of 64 columns side by side. Within a panel's row, the
// 16-byte chunks are permuted by the row's low bits (the 128-byte swizzle), against bank conflicts.
template <int kRowCount, int kColumnCount>
struct alignas(1024) Panels {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kCount = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kRowChunks = kPanelRowBytes / sizeof(uint4);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static_assert(kRows % 8 == 0, "The swizzle repeats every eight rows.");

  uint4 chunks[kCount][kRows][kRowChunks];

  // The eight elements from `column`, a multiple of eight.
  FMHA_DEVICE uint4& chunk_at(int row, int column) {
    return chunks[column / kPanelColumns][row][(column % kPanelColumns / 8) ^ (row % 8)];
  }

  // Applies `change` to every chunk of the rows [first_row, end_row), with all lanes of one warp.
  template <class Change>
  FMHA_DEVICE void change_rows(int first_row, int end_row, Change change) {
#pragma unroll 1
    for (int panel = 0; panel < kCount; ++panel) {
#pragma unroll 1
      for (int index = first_row * kRowChunks + lane_index(); index < end_row * kRowChunks;
           index += kWarpThreads) {
        change(chunks[panel][index / kRowChunks][index % kRowChunks]);
      }
    }
    __syncwarp();
  }

  FMHA_DEVICE uint32_t address() const { return cute::cast_smem_ptr_to_uint(this); }
};

}  // namespace fmha
