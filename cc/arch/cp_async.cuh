// cp.async: copies into shared memory that a thread starts, commits in groups, and later waits for.
#pragma once

#include "arch/smem_tile.cuh"

namespace fmha {

// From 64-bit arithmetic in C++, the compiler makes up to five instructions.
FMHA_DEVICE const char* row_address(const char* first, int row, int row_bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(row_bytes));
  return first;
}

// `row_address` as one IMAD.WIDE, where ptxas would make three instructions of `mad.wide`. It is
// for loads that are bound by their instructions. The portable kernels lose 2% by this form.
FMHA_DEVICE const char* fused_row_address(const char* first, int row, int row_bytes) {
  asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.s32 low, %1, %2, low;"
      " madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high};}"
      : "+l"(first)
      : "r"(row), "r"(row_bytes));
  return first;
}

// Copies 16 bytes, or writes zeros unless `is_read`.
FMHA_DEVICE void cp_async(void* target, const void* source, bool is_read) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(int{is_read})
      : "memory");
}

FMHA_DEVICE void cp_async_float(float& target, const float* source, bool is_read) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
          cute::cast_smem_ptr_to_uint(&target)),
      "l"(source), "r"(int{is_read})
      : "memory");
}

// Brings a cache line into L2.
FMHA_DEVICE void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

FMHA_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when no more than the thread's last `kRunning` groups are unfinished.
template <int kRunning>
FMHA_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kRunning) : "memory");
}

// Rows that lie `step` bytes apart. Zeros follow the `bytes` of each.
struct alignas(16) RowSource {
  const char* first;
  int step, bytes;

  // Rows of an array, from `first_row` on and `row_step` apart.
  static FMHA_DEVICE RowSource of(const void* array, int bytes, int64_t first_row, int row_step) {
    return {static_cast<const char*>(array) + first_row * bytes, row_step * bytes, bytes};
  }
};

// With a warpgroup's threads, eight to a row. A thread's rows are `copied_row(0)`, and so on.
inline constexpr int kRowsCopiedAtOnce = kWarpgroupThreads / 8;

FMHA_DEVICE int copied_row(int index, uint32_t thread = threadIdx.x) {
  return index * kRowsCopiedAtOnce + thread / 8;
}

// `row_of(index)` gives the source's row for `copied_row(index)`, or -1 for zeros.
template <class Target, class RowOf>
FMHA_DEVICE void cp_async_rows(Target& target, RowSource source, RowOf row_of,
                               uint32_t thread = threadIdx.x) {
  thread = opaque(thread);
  const int column = thread % 8 * 8;
  uint4* const first = &target.chunk_at(thread / 8, column);
#pragma unroll
  for (int index = 0; index < Target::kRows / kRowsCopiedAtOnce; ++index) {
    const int row = row_of(index);
    const char* const start = row_address(source.first + 2 * column, row, source.step);
#pragma unroll
    for (int atom = 0; atom < Target::kAtoms; ++atom) {
      cp_async(first + (atom * Target::kRows + index * kRowsCopiedAtOnce) * Target::kRowChunks,
               start + atom * SwizzleAtom::kRowBytes,
               row >= 0 && 2 * column + atom * SwizzleAtom::kRowBytes < source.bytes);
    }
  }
}

}  // namespace fmha
