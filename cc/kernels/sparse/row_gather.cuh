// Gathers a warp's share of a block of keys, or of a tile's heads, into shared memory.
#pragma once

#include "arch/cache_bytes.cuh"
#include "arch/cp_async.cuh"
#include "arch/ldmatrix.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {

// Addresses that were kept from one gather to the next would spill.
FMHA_DEVICE int lane() { return opaque(threadIdx.x) % kWarpSize; }

// `kRows` rows of a tile from `first_row` on. Lane `i` gives the source's row for row `i` of those.
// A negative one gives zeros, as do the columns that the source lacks.
template <int kRows, int kBytes = 2>
class RowGather {
 public:
  FMHA_DEVICE RowGather(const void* array, int size, StoredRows rows, int first_column = 0)
      : first_(static_cast<const char*>(array) +
               (rows.first * size + first_column + own_column()) * kBytes),
        row_bytes_(rows.step * size * kBytes),
        columns_(size - first_column - own_column()) {}

  template <class Tile>
  FMHA_DEVICE void copy(Tile& target, int first_row, int source_row) const {
    const int own_row = lane() / kRowLanes;
    const LanePlace place(target, first_row + own_row, own_column());
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const int source = __shfl_sync(kAllLanes, source_row, row + own_row);
      const char* const start = fused_row_address(first_, source, row_bytes_);
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += SwizzleAtom::kColumns) {
        cp_async_to(address_of(place, row, column), start + column * kBytes,
                    source >= 0 && column < columns_);
      }
    }
  }

  // Once this lane's copies have landed. Its bytes lie where their first eight elements belong, so
  // it need wait for no other lane.
  template <class Element, class Tile>
  static FMHA_DEVICE void widen(DataType type, Tile& tile, int first_row) {
    const LanePlace place(tile, first_row + lane() / kRowLanes, own_column());
    with_byte_type(type, [&](auto tag) {
      using Byte = typename decltype(tag)::Type;
#pragma unroll 1
      for (int column = 0; column < Tile::kColumns; column += SwizzleAtom::kColumns) {
        const uint32_t first = place.plus(0, 0) + column / SwizzleAtom::kColumns * Tile::kAtomBytes;
        constexpr int kStepBytes = kRowsAtOnce * SwizzleAtom::kRowBytes;
        uint4 bytes[kRows / kRowsAtOnce];
#pragma unroll
        for (int step = 0; step < kRows / kRowsAtOnce; ++step)
          bytes[step] = load_shared(first + step * kStepBytes);
#pragma unroll
        for (int step = 0; step < kRows / kRowsAtOnce; ++step)
          store_widened<Element, Byte>(first + step * kStepBytes, bytes[step]);
      }
    });
  }

  // Room for the bytes of `kColumns`, in which each lane has chunks of its own. Unlike `widen`, the
  // next two let rows travel before their tile is free.
  template <int kColumns>
  using Bytes = uint4[kRows / 8][kColumns / SwizzleAtom::kColumns][kWarpSize];

  // Starts the first rows on their way.
  template <class Staged>
  FMHA_DEVICE void stage(Staged& staged, int source_row) const {
#pragma unroll 1
    for (int step = 0; step < kRows / kRowsAtOnce; ++step)
      stage_step(staged[step], step, source_row), cp_async_commit();
  }

  // Widens the staged rows into a tile. Each step's room goes at once to the next rows, if any.
  template <class Element, class Staged, class Tile>
  FMHA_DEVICE void unstage(DataType type, Staged& staged, Tile& target, int first_row,
                           bool has_next, int next_row) const {
#pragma unroll 1
    for (int step = 0; step < kRows / kRowsAtOnce; ++step) {
      const LanePlace place(target, first_row + step * kRowsAtOnce + lane() / kRowLanes,
                            own_column());
      const uint32_t source = cute::cast_smem_ptr_to_uint(&staged[step][0][lane()]);
      cp_async_wait<kRows / kRowsAtOnce - 1>();
      uint4 bytes = load_shared(source);
      with_byte_type(type, [&](auto tag) {
#pragma unroll
        for (int atom = 0; atom < Tile::kAtoms; ++atom) {
          const uint4 own = bytes;
          if (atom + 1 < Tile::kAtoms) bytes = load_shared(source + (atom + 1) * sizeof(**staged));
          store_widened<Element, typename decltype(tag)::Type>(
              place.plus(0, atom * SwizzleAtom::kColumns), own);
        }
      });
      if (has_next) stage_step(staged[step], step, next_row);
      cp_async_commit();
    }
  }

 private:
  // A swizzle atom's row takes so many lanes, so each instruction asks for whole sectors.
  static constexpr int kRowLanes = 4 * kBytes, kRowsAtOnce = kWarpSize / kRowLanes;

  static FMHA_DEVICE int own_column() { return lane() % kRowLanes * 16 / kBytes; }

  // Four rows on, the swizzle differs in one bit.
  template <class Tile>
  static FMHA_DEVICE uint32_t address_of(const LanePlace<Tile>& place, int row, int column) {
    return (place.plus(0, 0) ^ row % 8 * 16) + row * SwizzleAtom::kRowBytes +
           column / SwizzleAtom::kColumns * Tile::kAtomBytes;
  }

  static FMHA_DEVICE void cp_async_to(uint32_t address, const void* source, bool is_read) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
            address),
        "l"(source), "r"(int{is_read})
        : "memory");
  }

  template <int kAtoms>
  FMHA_DEVICE void stage_step(uint4 (&staged)[kAtoms][kWarpSize], int step, int source_row) const {
    const int source = __shfl_sync(kAllLanes, source_row, step * kRowsAtOnce + lane() / kRowLanes);
    const char* const start = fused_row_address(first_, source, row_bytes_);
    uint4* const own = &staged[0][lane()];
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int column = atom * SwizzleAtom::kColumns;
      cp_async(own + atom * kWarpSize, start + column, source >= 0 && column < columns_);
    }
  }

  // Into a swizzled chunk and its neighbour.
  template <class Element, class Byte>
  static FMHA_DEVICE void store_widened(uint32_t address, uint4 bytes) {
    const auto widened = [](uint32_t first, uint32_t second) {
      return uint4{
          as<Element>(to_float16<Byte, 0, 1>(first)), as<Element>(to_float16<Byte, 2, 3>(first)),
          as<Element>(to_float16<Byte, 0, 1>(second)), as<Element>(to_float16<Byte, 2, 3>(second))};
    };
    store_shared(address, widened(bytes.x, bytes.y));
    store_shared(address ^ 16, widened(bytes.z, bytes.w));
  }

  // bfloat16 holds all the bits that a byte had.
  template <class Element>
  static FMHA_DEVICE uint32_t as(uint32_t halves) {
    if constexpr (std::is_same_v<Element, Float16>) {
      return halves;
    } else {
      return __byte_perm(__float_as_uint(unpack<Float16>(halves, false)),
                         __float_as_uint(unpack<Float16>(halves, true)), 0x7632);
    }
  }

  const char* first_;
  int row_bytes_, columns_;
};

// The tile's heads, in an array with a row for each query row.
template <int kRows, class Tile>
FMHA_DEVICE void gather_heads(Tile& target, int first_row, const void* array, int size,
                              const ForwardProblem& problem, const SparseTile& tile,
                              int first_column = 0) {
  const int head = first_row + lane();
  RowGather<kRows>(array, size, {tile.first_row(problem), 1}, first_column)
      .copy(target, first_row, head < tile.heads ? head : -1);
}

}  // namespace fmha::sparse
