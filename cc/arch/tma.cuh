// Copies through the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90.hpp>

#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"

namespace fmha {

using CacheHint = cute::TMA::CacheHintSm90;

// Where a box starts in an array [batch, tokens, heads, size]. What lies outside reads as zeros.
struct BoxOrigin {
  int batch, token, head, column = 0;
};

FMHA_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  cute::prefetch_tma_descriptor(&map);
}

// Loads a box into each swizzle atom, from `first_row` on. `full` must expect their bytes.
template <class Target>
FMHA_DEVICE void load_box(Target& target, int first_row, const CUtensorMap& map, BoxOrigin origin,
                          CacheHint hint, Barrier& full) {
#pragma unroll
  for (int atom = 0; atom < Target::kAtoms; ++atom) {
    cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full),
                                 static_cast<uint64_t>(hint), target.chunks[atom][first_row],
                                 origin.column + atom * SwizzleAtom::kColumns, origin.head,
                                 origin.token, origin.batch);
  }
}

// Loads a box of `rows` rows, and completes `full` with it. One thread calls this.
template <class Target>
FMHA_DEVICE void tma_load_tile(Target& target, int rows, const CUtensorMap& map, BoxOrigin origin,
                               CacheHint hint, Barrier& full) {
  full.arrive_and_expect_tx(rows * Target::kAtoms * SwizzleAtom::kRowBytes);
  load_box(target, 0, map, origin, hint, full);
}

// Adds consecutive bytes to what `full` waits for. This does not count as an arrival.
template <class T>
FMHA_DEVICE void load_bytes(T& target, const void* source, Barrier& full) {
  full.expect_transaction(sizeof(T));
  cute::SM90_BULK_COPY_G2S::copy(source, reinterpret_cast<uint64_t*>(&full), &target, sizeof(T));
}

// Stores floats, or adds them to the target. It returns when `source` may be overwritten.
template <class T>
FMHA_DEVICE void store_or_add_floats(float* target, const T& source, bool add) {
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
        "r"(cute::cast_smem_ptr_to_uint(&source)), "n"(sizeof(T))
        : "memory");
  } else {
    cute::SM90_BULK_COPY_S2G::copy(&source, target, sizeof(T));
  }
  cute::tma_store_arrive();
  cute::tma_store_wait<0>();
}

// Brings into L2 what `tma_load_tile` will ask for.
template <class Target>
FMHA_DEVICE void tma_prefetch_tile(const CUtensorMap& map, BoxOrigin origin) {
#pragma unroll
  for (int atom = 0; atom < Target::kAtoms; ++atom) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, origin.column + atom * SwizzleAtom::kColumns,
                                           origin.head, origin.token, origin.batch);
  }
}

}  // namespace fmha
