// ldmatrix and stmatrix: 8 by 8 matrices of 16 bits, between shared memory and a warp's fragments.
#pragma once

#include "arch/smem_tile.cuh"

namespace fmha {

// Each eight lanes give the addresses of one matrix's rows.
template <bool kTransposes, int kCount>
FMHA_DEVICE void ldmatrix(uint32_t (&words)[kCount], uint32_t row) {
#define FMHA_LOAD(SHAPE, TARGETS, ...)                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8." SHAPE ".shared.b16 " TARGETS ";" \
               : __VA_ARGS__                                                  \
               : "r"(row)                                                     \
               : "memory")
#define FMHA_LOAD_TWO(SHAPE) FMHA_LOAD(SHAPE, "{%0, %1}, [%2]", "=r"(words[0]), "=r"(words[1]))
#define FMHA_LOAD_FOUR(SHAPE)                                                                \
  FMHA_LOAD(SHAPE, "{%0, %1, %2, %3}, [%4]", "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), \
            "=r"(words[3]))
  static_assert(kCount == 2 || kCount == 4);
  if constexpr (kCount == 2 && kTransposes) FMHA_LOAD_TWO("x2.trans");
  if constexpr (kCount == 2 && !kTransposes) FMHA_LOAD_TWO("x2");
  if constexpr (kCount == 4 && kTransposes) FMHA_LOAD_FOUR("x4.trans");
  if constexpr (kCount == 4 && !kTransposes) FMHA_LOAD_FOUR("x4");
#undef FMHA_LOAD_FOUR
#undef FMHA_LOAD_TWO
#undef FMHA_LOAD
}

// It needs compute capability 9.0.
FMHA_DEVICE void stmatrix(uint32_t row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// 16 bytes or one word for each lane, at such an address.

FMHA_DEVICE uint4 load_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// Otherwise it gives anything, and costs neither a branch nor moves.
FMHA_DEVICE float4 load_shared_if(bool condition, uint32_t address) {
  float4 four;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%5];}"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(int{condition}), "r"(address)
               : "memory");
  return four;
}

FMHA_DEVICE void store_shared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

FMHA_DEVICE void store_shared_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// A lane's address in a `SmemTile`, from which its others take at most one instruction to find.
template <class Matrix>
class LanePlace {
 public:
  // `column` is a multiple of eight, and `word` counts from there.
  FMHA_DEVICE LanePlace(const Matrix& matrix, uint32_t row, uint32_t column, uint32_t word = 0)
      : address_(matrix.address() + 4 * word + column / SwizzleAtom::kColumns * Matrix::kAtomBytes +
                 row * SwizzleAtom::kRowBytes +
                 ((column % SwizzleAtom::kColumns / 8) ^ (row % 8)) * 16) {
    address_ = opaque(address_);
  }

  // `rows` is a multiple of eight. Within a swizzle atom, `columns` shares no bit with the lane's
  // column.
  FMHA_DEVICE uint32_t plus(uint32_t rows, uint32_t columns) const {
    return (address_ ^ columns % SwizzleAtom::kColumns * 2) +
           columns / SwizzleAtom::kColumns * Matrix::kAtomBytes + rows * SwizzleAtom::kRowBytes;
  }

  // The place that `plus` gives, for offsets that are not constants.
  FMHA_DEVICE LanePlace moved(uint32_t rows, uint32_t columns) const {
    LanePlace place = *this;
    place.address_ = opaque(plus(rows, columns));
    return place;
  }

 private:
  uint32_t address_;
};

}  // namespace fmha
