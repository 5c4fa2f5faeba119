// WGMMA, Hopper's asynchronous warpgroup MMA: M = 64, N columns, K = 16 (the depth).
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "arch/numbers.cuh"
#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "core/integers.h"

namespace fmha::wgmma {

namespace gmma = cute::SM90::GMMA;

inline constexpr int kDepth = 16;

// Whether an operand's rows in shared memory run along the GEMM's K (K-major) or across (MN-major).
inline constexpr auto kMajorK = gmma::Major::K;
inline constexpr auto kMajorMN = gmma::Major::MN;

// CUTLASS has one type for each width. Its own selector would triple the compile time.
template <class Element, int kWidth, gmma::Major kLeft, gmma::Major kRight>
struct Instruction;

#define FMHA_WGMMA_TYPE(ELEMENT, TYPES, WIDTH)                          \
  template <gmma::Major kLeft, gmma::Major kRight>                      \
  struct Instruction<ELEMENT, WIDTH, kLeft, kRight> {                   \
    using SS = gmma::MMA_64x##WIDTH##x16_##TYPES##_SS<kLeft, kRight>;   \
    using RS = gmma::MMA_64x##WIDTH##x16_##TYPES##_RS<kMajorK, kRight>; \
  };
#define FMHA_WGMMA_WIDTH(WIDTH)              \
  FMHA_WGMMA_TYPE(Float16, F32F16F16, WIDTH) \
  FMHA_WGMMA_TYPE(Bfloat16, F32BF16BF16, WIDTH)
FMHA_WGMMA_WIDTH(8)
FMHA_WGMMA_WIDTH(32)
FMHA_WGMMA_WIDTH(40)
FMHA_WGMMA_WIDTH(48)
FMHA_WGMMA_WIDTH(64)
FMHA_WGMMA_WIDTH(80)
FMHA_WGMMA_WIDTH(96)
FMHA_WGMMA_WIDTH(128)
FMHA_WGMMA_WIDTH(192)
FMHA_WGMMA_WIDTH(256)
#undef FMHA_WGMMA_WIDTH

// 8-bit MMAs have K = 32, which is as many bytes. So a `SmemTile` counts their elements in pairs.
#define FMHA_WGMMA_WIDTH(WIDTH)                               \
  template <>                                                 \
  struct Instruction<E4m3, WIDTH, kMajorK, kMajorK> {         \
    using SS = gmma::MMA_64x##WIDTH##x32_F32E4M3E4M3_SS_TN<>; \
    using RS = gmma::MMA_64x##WIDTH##x32_F32E4M3E4M3_RS_TN<>; \
  };                                                          \
  template <>                                                 \
  struct Instruction<Int8, WIDTH, kMajorK, kMajorK> {         \
    using SS = gmma::MMA_64x##WIDTH##x32_S32S8S8_SS_TN;       \
  };
FMHA_WGMMA_WIDTH(8)
FMHA_WGMMA_WIDTH(64)
FMHA_WGMMA_WIDTH(128)
#undef FMHA_WGMMA_WIDTH
#undef FMHA_WGMMA_TYPE

// The WGMMA descriptor of a `SmemTile`, one step along K at a time.
template <class Matrix, gmma::Major kMajor>
class SmemDescriptor {
 public:
  static constexpr gmma::Major kOrder = kMajor;
  static constexpr int kSteps = (kMajor == kMajorK ? Matrix::kColumns : Matrix::kRows) / kDepth;

  // The matrix `index` places after `first`, from a swizzle atom and a row (a multiple of eight)
  // on.
  FMHA_DEVICE SmemDescriptor(const Matrix* first, int index, int atom = 0, int row = 0)
      : low_word_((first->address() >> 4) + (kAtomStride << 16) + index * (sizeof(Matrix) >> 4) +
                  atom * (Matrix::kAtomBytes >> 4) + row * (SwizzleAtom::kRowBytes >> 4)) {}

  // Of a matrix of the same size that starts so many columns further on.
  FMHA_DEVICE SmemDescriptor from_column(uint32_t column) const {
    static_assert(kMajor == kMajorK);
    SmemDescriptor moved = *this;
    moved.low_word_ += column / SwizzleAtom::kColumns * (Matrix::kAtomBytes >> 4) +
                       column % SwizzleAtom::kColumns / 8;
    return moved;
  }

  // `first` is where an MMA starts along N.
  FMHA_DEVICE uint64_t step(int index, int first = 0) const {
    const int column = index * kDepth;
    const int bytes = kMajor == kMajorK ? column / SwizzleAtom::kColumns * Matrix::kAtomBytes +
                                              column % SwizzleAtom::kColumns * 2
                                        : index * kDepth * SwizzleAtom::kRowBytes;
    const int skipped = kMajor == kMajorK ? first * SwizzleAtom::kRowBytes
                                          : first / SwizzleAtom::kColumns * Matrix::kAtomBytes;
    return uint64_t{kHighWord} << 32 | (low_word_ + ((bytes + skipped) >> 4));
  }

 private:
  // A descriptor counts in 16 bytes. Only MN-major operands span several swizzle atoms in one MMA.
  static constexpr uint32_t kAtomStride = kMajor == kMajorMN ? Matrix::kAtomBytes >> 4 : 1;
  // The 128-byte swizzle, and the distance between groups of eight rows.
  static constexpr uint32_t kHighWord = 1u << 30 | (8 * SwizzleAtom::kRowBytes) >> 4;

  uint32_t low_word_;
};

// A B operand for which the MMA's eight columns add up to the row sums of A. It is the identity of
// size eight, without a swizzle, and strides of zero repeat it along K. With all ones, the tensor
// cores would truncate every small term that meets a large one. In e4m3 it is all ones even so,
// since O loses as much, and then every column has the whole sums.
template <class Element>
struct alignas(16) RowSummer {
  uint32_t words[kWarpSize];

  // A whole warp.
  FMHA_DEVICE void fill() {
    if constexpr (std::is_same_v<Element, E4m3>) {
      words[lane_index()] = 0x38383838;
    } else {
      const int offset = lane_index() / 4 - lane_index() % 4 * 2;
      words[lane_index()] = pack<Element>(offset == 0, offset == 1);
    }
    fence_proxy_async();
  }

  FMHA_DEVICE uint64_t descriptor() const { return cute::cast_smem_ptr_to_uint(this) >> 4; }
};

// Both operands of an unsigned 8-bit MMA that gives `kValue` everywhere, by the same strides.
struct alignas(16) IntegerOffset {
  static constexpr int kValue = 2 * kDepth * 255 * 255;

  uint32_t words[kWarpSize];

  // A whole warp.
  FMHA_DEVICE void fill() { words[lane_index()] = ~0u, fence_proxy_async(); }

  FMHA_DEVICE uint64_t descriptor() const { return cute::cast_smem_ptr_to_uint(this) >> 4; }
};

namespace detail {

template <class Mma, class Sum, size_t... kIndex, class... Operands>
FMHA_DEVICE void issue(Sum* acc, bool accumulate, std::index_sequence<kIndex...>,
                       const Operands&... operands) {
  Mma::fma(operands..., acc[kIndex]..., static_cast<gmma::ScaleOut>(accumulate));
}

}  // namespace detail

template <class Matrix, class... Place>
FMHA_DEVICE auto k_major(const Matrix* first, Place... place) {
  return SmemDescriptor<Matrix, kMajorK>(first, place...);
}

template <class Matrix, class... Place>
FMHA_DEVICE auto mn_major(const Matrix* first, Place... place) {
  return SmemDescriptor<Matrix, kMajorMN>(first, place...);
}

// Keeps the compiler from moving uses of these registers past this point: it does not know that the
// WGMMAs run on after their instructions.
template <class T, int kCount>
FMHA_DEVICE void fence_operands(T (&registers)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) cute::warpgroup_fence_operand(registers[index]);
}

// Issues acc = left * right, or with `accumulate` +=, as one commit group, with both operands in
// shared memory. The shallower one says how deep it goes.
template <class Element, class Sum, int kCount, class Left, class Right>
FMHA_DEVICE void gemm_ss(Sum (&acc)[kCount], const Left& left, const Right& right,
                         bool accumulate = false) {
  using Mma = typename Instruction<Element, 2 * kCount, Left::kOrder, Right::kOrder>::SS;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < min(Left::kSteps, Right::kSteps); ++step) {
    detail::issue<Mma>(acc, step > 0 || accumulate, std::make_index_sequence<kCount>{},
                       left.step(step), right.step(step));
  }
  cute::warpgroup_commit_batch();
}

// `gemm_ss` in INT8, plus an offset.
template <class Left, class Right>
FMHA_DEVICE void gemm_ss(uint32_t (&acc)[64], const Left& left, const Right& right,
                         const IntegerOffset& offset) {
  using Mma = typename Instruction<Int8, 128, Left::kOrder, Right::kOrder>::SS;
  constexpr auto kSums = std::make_index_sequence<64>{};
  cute::warpgroup_arrive();
  detail::issue<gmma::MMA_64x128x32_S32U8U8_SS_TN>(acc, false, kSums, offset.descriptor(),
                                                   offset.descriptor());
#pragma unroll
  for (int step = 0; step < Left::kSteps; ++step)
    detail::issue<Mma>(acc, true, kSums, left.step(step), right.step(step));
  cute::warpgroup_commit_batch();
}

// `gemm_ss`, where the left operand's first columns are also `held` in registers.
template <class Element, int kCount, int kWords, class Left, class Right>
FMHA_DEVICE void gemm_rs_then_ss(float (&acc)[kCount], uint32_t (&held)[kWords], const Left& left,
                                 const Right& right) {
  using Mmas = Instruction<Element, 2 * kCount, kMajorK, Right::kOrder>;
  constexpr auto kSums = std::make_index_sequence<kCount>{};
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
    const uint32_t* const words = held + 4 * step;
    detail::issue<typename Mmas::RS>(acc, step > 0, kSums, words[0], words[1], words[2], words[3],
                                     right.step(step));
  }
#pragma unroll
  for (int step = kWords / 4; step < Left::kSteps; ++step)
    detail::issue<typename Mmas::SS>(acc, true, kSums, left.step(step), right.step(step));
  cute::warpgroup_commit_batch();
}

// Issues acc += left * right as one commit group, with the left operand in registers. Without
// `accumulate` it overwrites `acc`. K runs backwards: the first keys are often attention sinks, and
// each step after them would truncate a little of their large terms. `also` adds MMAs to each step.
// An instruction must fit the registers that a thread starts with, which `kMaxWidth` sees to.
template <class Element, int kMaxWidth = 256, int kCount, int kWords, class Right, class... Also>
FMHA_DEVICE void gemm_rs(float (&acc)[kCount], uint32_t (&left)[kWords], const Right& right,
                         bool accumulate = true, Also... also) {
  constexpr int kWidth = min(2 * kCount, kMaxWidth), kRest = 2 * kCount % kWidth;
  static_assert(kWords == 4 * Right::kSteps);
  fence_operands(acc), fence_operands(left);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = Right::kSteps - 1; step >= 0; --step) {
    const uint32_t* words = left + 4 * step;
    const bool is_first = step == Right::kSteps - 1;
    const auto issue = [&](auto width, int column) {
      using Mma = typename Instruction<Element, width(), kMajorK, Right::kOrder>::RS;
      detail::issue<Mma>(acc + column / 2, !is_first || accumulate,
                         std::make_index_sequence<width() / 2>{}, words[0], words[1], words[2],
                         words[3], right.step(step, column));
    };
#pragma unroll
    for (int column = 0; column < 2 * kCount - kRest; column += kWidth)
      issue(std::integral_constant<int, kWidth>{}, column);
    if constexpr (kRest > 0) issue(std::integral_constant<int, kRest>{}, 2 * kCount - kRest);
    (also(words, is_first), ...);
  }
  cute::warpgroup_commit_batch();
}

// `gemm_rs` with its tangent, in the same commit group.
template <class Element, int kCount, int kWords, class Right>
FMHA_DEVICE void gemm_rs_dual(float (&acc)[kCount], float (&acc_tangent)[kCount],
                              uint32_t (&left)[kWords], uint32_t (&left_tangent)[kWords],
                              const Right& right, const Right& right_tangent) {
  using Mma = typename Instruction<Element, 2 * kCount, kMajorK, Right::kOrder>::RS;
  fence_operands(acc_tangent), fence_operands(left_tangent);
  gemm_rs<Element>(acc, left, right, true, [&](const uint32_t* words, bool) {
    const auto add = [&](const uint32_t* four, const Right& other) {
      detail::issue<Mma>(acc_tangent, true, std::make_index_sequence<kCount>{}, four[0], four[1],
                         four[2], four[3], other.step((words - left) / 4));
    };
    add(words, right_tangent), add(left_tangent + (words - left), right);
  });
}

// For `gemm_rs`'s `also`. It overwrites `acc`.
template <class Element>
FMHA_DEVICE auto row_sums_into(float (&acc)[4], const RowSummer<Element>& summer) {
  using Mma = typename Instruction<Element, 8, kMajorK, kMajorK>::RS;
  return [&](const uint32_t* words, bool is_first) {
    detail::issue<Mma>(acc, !is_first, std::make_index_sequence<4>{}, words[0], words[1], words[2],
                       words[3], summer.descriptor());
  };
}

// Returns when no more than the last `kRunning` commit groups are unfinished. `finished` are the
// register arrays that the others wrote or read.
template <int kRunning, class... Registers>
FMHA_DEVICE void wait(Registers&... finished) {
  cute::warpgroup_wait<kRunning>();
  (fence_operands(finished), ...);
}

}  // namespace fmha::wgmma
