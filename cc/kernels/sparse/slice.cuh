// A warp's 16 rows by 128 columns, loaded from global memory straight into MMA operands.
//
// No two tiles need the same keys, so shared memory would only add a stop on the way. Each lane
// loads 16 bytes at a time from two rows. That permutes the columns, which a dot product does not
// mind if both sides have the same order.
#pragma once

#include "arch/cache_bytes.cuh"
#include "arch/cp_async.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/sparse/instances.h"

namespace fmha::sparse {

// A lane has four chunks of eight columns in each of its rows.
inline constexpr int kChunks = 4;

// `kCacheBytes` is the width of a key's elements, which all other operands follow.
template <int kCacheBytes>
FMHA_DEVICE int chunk_column(int chunk) {
  return kCacheBytes == 1 ? chunk / 2 * 64 + quad_lane() * 16 + chunk % 2 * 8
                          : chunk * 32 + quad_lane() * 8;
}

// Either operand of a product of rows. In an accumulator, a lane's slot `8 * chunk + i` is column
// `chunk_column(chunk) + i`.
struct Slice {
  uint32_t words[kLaneRows][4 * kChunks];

  FMHA_DEVICE void set(int row, int chunk, uint4 four) {
    uint32_t* const own = words[row] + 4 * chunk;
    own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
  }
};

// The rows of an array, from one slice's columns on. Other columns, and negative rows, are zeros.
template <int kBytes, int kCacheBytes = kBytes>
class SliceReader {
 public:
  FMHA_DEVICE SliceReader(const void* array, int size, StoredRows rows, int slice)
      : first_(static_cast<const char*>(array) +
               (rows.first * size + slice * kSliceColumns + chunk_column<kCacheBytes>(0)) * kBytes),
        row_bytes_(rows.step * size * kBytes),
        columns_(size - slice * kSliceColumns - chunk_column<kCacheBytes>(0)) {}

  // A latent's value is the start of its row.
  static FMHA_DEVICE SliceReader of_values(const ForwardProblem& problem, StoredRows rows,
                                           int slice) {
    const int size = problem.is_mla ? problem.head_size : problem.value_size;
    SliceReader reader(problem.value, size, rows, slice);
    reader.columns_ -= size - problem.value_size;
    return reader;
  }

  // Bytes fill the even chunks, until they are widened.
  FMHA_DEVICE void load(const int (&rows)[kLaneRows], Slice& target) const {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const char* const start = fused_row_address(first_, rows[row], row_bytes_);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2 / kBytes) {
        const int column = chunk_column<kCacheBytes>(chunk) - chunk_column<kCacheBytes>(0);
        const auto source = reinterpret_cast<const uint4*>(start + column * kBytes);
        target.set(row, chunk, rows[row] >= 0 && column < columns_ ? __ldg(source) : uint4{});
      }
    }
  }

  // The first `count` rows.
  FMHA_DEVICE Slice load_first(int count) const {
    Slice slice;
    load({row_in_warp(0) < count ? row_in_warp(0) : -1,
          row_in_warp(1) < count ? row_in_warp(1) : -1},
         slice);
    return slice;
  }

 private:
  const char* first_;
  int row_bytes_, columns_;
};

// In place, and exactly.
template <class Element>
FMHA_DEVICE void widen(DataType type, Slice& slice) {
  with_byte_type(type, [&](auto tag) {
    using Byte = typename decltype(tag)::Type;
#pragma unroll
    for (int index = 0; index < kLaneRows * kChunks / 2; ++index) {
      uint32_t* const words = slice.words[index % kLaneRows] + index / kLaneRows * 8;
#pragma unroll
      for (int word = 3; word >= 0; --word) {
        const uint32_t bytes = __byte_perm(words[word], 0, 0x3120);
        words[2 * word] = widen_bytes<Element, Byte>(bytes, false);
        words[2 * word + 1] = widen_bytes<Element, Byte>(bytes, true);
      }
    }
  });
}

// One chunk's part of acc += left * right^T, where each of the right's `words` is eight rows.
template <class Element>
FMHA_DEVICE void add_chunk_product(float* acc, const uint32_t* top, const uint32_t* bottom,
                                   const uint32_t* right) {
#pragma unroll
  for (int word = 0; word < 4; word += 2) {
    const uint32_t left[] = {top[word], bottom[word], top[word + 1], bottom[word + 1]};
    mma_m16n8k16<Element>(acc, left, right[word], right[word + 1]);
  }
}

// acc + left * right^T
template <class Element>
FMHA_DEVICE Fragment<16> product_of_rows(const Slice& left, const Slice& right,
                                         Fragment<16> acc = {}) {
#pragma unroll
  for (int index = 0; index < 2 * kChunks; ++index) {
    const int word = index / 2 * 4, half = index % 2;
    add_chunk_product<Element>(acc.values + 4 * half, left.words[0] + word, left.words[1] + word,
                               right.words[half] + word);
  }
  return acc;
}

// Of an 8 by 8 matrix, of which each lane has a word.
FMHA_DEVICE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <class Element>
FMHA_DEVICE PackedFragment<Element, 16> transposed(const PackedFragment<Element, 16>& matrix) {
  return {{transposed(matrix.words[0]), transposed(matrix.words[2]), transposed(matrix.words[1]),
           transposed(matrix.words[3])}};
}

// acc += weights * rows, for the columns of one word.
template <class Element>
FMHA_DEVICE void add_weighted_word(float* acc, const PackedFragment<Element, 16>& weights,
                                   const Slice& rows, int word) {
  mma_m16n8k16<Element>(acc, weights.words, transposed(rows.words[0][word]),
                        transposed(rows.words[1][word]));
}

// The same for the first `columns`, or more.
template <class Element>
FMHA_DEVICE void add_weighted_rows(Fragment<kSliceColumns>& acc,
                                   const PackedFragment<Element, 16>& weights, const Slice& rows,
                                   int columns) {
#pragma unroll
  for (int word = 0; word < 4 * kChunks; ++word) {
    if (word == 2 * kChunks && columns <= kSliceColumns / 2) return;
    add_weighted_word(acc.values + 4 * word, weights, rows, word);
  }
}

// Calls `visit` with each chunk of an accumulator's row that is among `columns`, and its column.
template <int kCacheBytes, class Visit>
FMHA_DEVICE void for_each_chunk(Fragment<kSliceColumns>& acc, int row, int columns, Visit visit) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    float values[8];
#pragma unroll
    for (int index = 0; index < 8; ++index) values[index] = acc.at(row, 8 * chunk + index);
    if (const int column = chunk_column<kCacheBytes>(chunk); column < columns)
      visit(values, column);
  }
}

}  // namespace fmha::sparse
