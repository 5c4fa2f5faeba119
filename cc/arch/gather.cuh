// Gathers rows from anywhere in global memory into a `SmemTile` with cp.async, 16 bytes a lane.
#pragma once

#include <climits>

#include "arch/cp_async.cuh"
#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"

namespace fmha {

// The row of a gather that a lane's entry `index` of `source_rows` is for. Each row is thus known
// to one of the eight lanes that copy it.
FMHA_DEVICE int gathered_row(int index) {
  return index * kWarpSize + lane_index() % 8 * 4 + lane_index() / 8;
}

// A whole warp. The rows of `source` have `size` 16-bit elements, which are read from
// `first_column` on. A negative row gives zeros, as do the columns past `size`.
template <class Target>
FMHA_DEVICE void gather_rows(Target& target, const void* source, int size, int first_column,
                             const int (&source_rows)[Target::kRows / kWarpSize]) {
  // Eight lanes copy a row of a swizzle atom, so that each instruction asks for whole cache lines.
  constexpr int kRowsAtOnce = kWarpSize / Target::kRowChunks;
  constexpr int kAhead = 4;
  const int own_row = lane_index() / Target::kRowChunks;
  const int column = lane_index() % Target::kRowChunks * 8;
  const uint32_t place = cute::cast_smem_ptr_to_uint(&target.chunk_at(own_row, column));
  // Without the shuffle, ptxas adds the source's address again for each row.
  const auto first = reinterpret_cast<const char*>(__shfl_sync(
      kAllLanes, reinterpret_cast<uint64_t>(source) + 2 * (first_column + column), lane_index()));
  const int row_bytes = 2 * size;
  int least_row[Target::kAtoms];
#pragma unroll
  for (int atom = 0; atom < Target::kAtoms; ++atom) {
    least_row[atom] = first_column + column + atom * SwizzleAtom::kColumns < size ? 0 : INT_MAX;
    asm("" : "+r"(least_row[atom]));  // Keeps each predicate one comparison.
  }

#pragma unroll
  for (int batch = 0; batch < Target::kRows; batch += kAhead * kRowsAtOnce) {
    int rows[kAhead];  // A shuffle takes several times as long as the copy that it leads to.
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      rows[step] = __shfl_sync(kAllLanes, source_rows[batch / kWarpSize],
                               batch % kWarpSize / kRowsAtOnce + step, Target::kRowChunks);
    }
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      const int row = batch + step * kRowsAtOnce;
      const char* const start = fused_row_address(first, rows[step], row_bytes);
      // Four rows on, the swizzle differs in one bit.
      const uint32_t address = (place ^ row % 8 * 16) + row * SwizzleAtom::kRowBytes;
#pragma unroll
      for (int atom = 0; atom < Target::kAtoms; ++atom) {
        asm volatile(
            "{.reg .pred p; setp.lt.s32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::
                "r"(address + atom * Target::kAtomBytes),
            "l"(start + atom * SwizzleAtom::kRowBytes), "r"(rows[step]), "r"(least_row[atom])
            : "memory");
      }
    }
  }
}

// The same for a float of each row.
template <int kRows>
FMHA_DEVICE void gather_floats(float (&target)[kRows], const float* source,
                               const int (&source_rows)[kRows / kWarpSize]) {
#pragma unroll
  for (int index = 0; index < kRows / kWarpSize; ++index)
    cp_async_float(target[gathered_row(index)], source + source_rows[index],
                   source_rows[index] >= 0);
}

// Each lane arrives at `full` once its copies so far are done.
FMHA_DEVICE void arrive_after_gathers(Barrier& full) {
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
}

FMHA_DEVICE void wait_for_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fmha
