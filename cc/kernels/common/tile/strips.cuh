// Strips: 64 rows of one swizzle atom. Kernels that stream all their operands through shared
// memory, a few strips at a time, take any head size in any type.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/common/tile/gemm_tf32.cuh"

namespace fmha {

using Strip = SmemTile<64, SwizzleAtom::kColumns>;

template <class Operand>
inline constexpr int kStripColumns = SwizzleAtom::kRowBytes / sizeof(Operand);

// Joins the next cp.async group. A strip past the end of the rows is left as it is.
template <class RowOf>
FMHA_DEVICE void copy_strip(Strip& target, RowSource source, int strip, RowOf row_of) {
  source.first += strip * SwizzleAtom::kRowBytes, source.bytes -= strip * SwizzleAtom::kRowBytes;
  if (source.bytes > 0) cp_async_rows(target, source, row_of);
}

// Applies `change` to the chunks that this thread has copied, which need no barrier.
template <class Change>
FMHA_DEVICE void change_own_chunks(Strip& strip, Change change) {
  const uint32_t thread = opaque(threadIdx.x);
  uint4* const first = &strip.chunk_at(thread / 8, thread % 8 * 8);
#pragma unroll
  for (int row = 0; row < Strip::kRows; row += kRowsCopiedAtOnce)
    change(first[row * Strip::kRowChunks]);
}

// acc += left * right^T, for the warp's 16 rows of `left` from `first_row` on.
template <class Operand>
FMHA_DEVICE void add_strip_product(Fragment<Strip::kRows>& acc, const Strip& left, int first_row,
                                   const Strip& right) {
  Fragment<Strip::kRows> group[] = {acc};
  gemm_k_major_shallow<Operand, Strip::kColumns>(group, left_rows(left, first_row), right);
  acc = group[0];
}

// acc += left * right, in the columns of strip `index`. K runs backwards, as in `wgmma::gemm_rs`.
template <class Operand, int kColumns>
FMHA_DEVICE void add_to_strip(Fragment<kColumns>& acc, int index,
                              const PackedFragment<Operand, Strip::kRows>& left, Strip& right) {
  float* const own = acc.values + index * kStripColumns<Operand> / 2;
  if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll
    for (int depth = Strip::kRows - 8; depth >= 0; depth -= 8) {
      uint32_t words[4];
      left_words(words, left, depth);
      mma_step_tf32(own, words,
                    [&](int row, int chunk) { return right.chunks[0][depth + row][chunk ^ row]; });
    }
  } else {
    const LanePlace place(right, lane_index() % 16, lane_index() / 16 * 8);
#pragma unroll
    for (int depth = Strip::kRows - 16; depth >= 0; depth -= 16) {
#pragma unroll
      for (int column = 0; column < Strip::kColumns; column += 16) {
        uint32_t words[4];
        ldmatrix<true>(words, place.plus(depth, column));
        mma_m16n8k16<Operand>(own + column / 2, left.words + depth / 4, words[0], words[1]);
        mma_m16n8k16<Operand>(own + column / 2 + 4, left.words + depth / 4, words[2], words[3]);
      }
    }
  }
}

}  // namespace fmha
