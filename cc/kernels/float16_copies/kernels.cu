// Measures a float32 call's operands, and then copies them to float16 at their heads' scales.
#include "arch/vectors.cuh"
#include "kernels/float16_copies/instances.h"

namespace fmha::float16_copies {
namespace {

constexpr int kRowLanes = 8, kRowsAtOnce = kWarpSize / kRowLanes;
constexpr int kLaneRows = Params::kWarpRows / kRowsAtOnce;

// A warp's rows, of which each eight lanes have a few.
struct Chunk {
  int array, element, key_head, index;
  int64_t firsts[kLaneRows];  // Of the rows' entries; -1 for a row that does not exist.
  bool is_live[kLaneRows];

  // Returns false for a warp that is left over.
  FMHA_DEVICE bool find(const Params& params, int block) {
    int64_t warp = int64_t{block} * Params::kWarps + warp_index();
    array = 0;
    while (array < Float16Copies::kArrays && warp >= params.end_warps[array]) ++array;
    if (array == Float16Copies::kArrays) return false;
    if (array > 0) warp -= params.end_warps[array - 1];
    const Float16Copies::Operand& operand = params.copies.operands[array];
    const Divmod of_head = params.key_heads.divmod(warp);
    const Divmod of_element = params.chunks[array].divmod(of_head.quotient);
    key_head = of_head.remainder, element = of_element.quotient, index = of_element.remainder;
#pragma unroll
    for (int each = 0; each < kLaneRows; ++each) {
      const auto [token, head] = operand.group_heads.divmod(
          index * Params::kWarpRows + each * kRowsAtOnce + lane_index() / kRowLanes);
      const int64_t group =
          (int64_t{element} * operand.tokens + token) * params.key_heads.value() + key_head;
      const int64_t first = (group * operand.group_heads.value() + head) * operand.size;
      firsts[each] = token < operand.tokens ? first : -1;
      is_live[each] =
          token < operand.tokens &&
          operand.live.contains(element, key_head * operand.group_heads.value() + head, token);
    }
    return true;
  }
};

// Some columns of a chunk, of which a lane has four in each half. Dead rows are zeros.
struct Columns {
  static constexpr int kCount = 2 * 4 * kRowLanes;

  int first;
  Vector<float, 4> fours[2][kLaneRows] = {};

  FMHA_DEVICE Columns(const Float16Copies::Operand& operand, const Chunk& chunk, int first)
      : first(first) {
#pragma unroll
    for (int index = 0; index < 2 * kLaneRows; ++index) {
      const int half = index % 2, row = index / 2, column = column_of(half);
      if (chunk.is_live[row] && column < operand.size)
        fours[half][row] = Vector<float, 4>::load_once(operand.source + chunk.firsts[row] + column);
    }
  }

  FMHA_DEVICE int column_of(int half) const {
    return first + 4 * (half * kRowLanes + lane_index() % kRowLanes);
  }
};

struct RowSize {
  float squares = 0.f;
  uint32_t largest = 0;  // The bits of a magnitude.

  FMHA_DEVICE void add(float value) {
    squares = fmaf(value, value, squares);
    largest = max(largest, __float_as_uint(value) & 0x7fffffff);
  }

  FMHA_DEVICE void add_up_lanes() {
#pragma unroll
    for (int bit = 1; bit < kRowLanes; bit *= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, bit);
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    }
  }
};

// Takes four columns of the lane's rows, and gives one of them over all the warp's rows: the
// largest of `rank(bits of a magnitude)`. All lanes call this.
template <class Rank>
FMHA_DEVICE uint32_t column_max(const Vector<float, 4> (&fours)[kLaneRows], Rank rank) {
  uint32_t largest[4] = {};
#pragma unroll
  for (int index = 0; index < 4 * kLaneRows; ++index) {
    const uint32_t bits = __float_as_uint(fours[index / 4][index % 4]) & 0x7fffffff;
    largest[index % 4] = max(largest[index % 4], rank(bits));
  }
  // Each step halves the columns that a lane has, and doubles their rows.
#pragma unroll
  for (int half = 2; half > 0; half /= 2) {
    const bool is_upper = lane_index() & half * kRowLanes;
#pragma unroll
    for (int low = 0; low < half; ++low) {
      const uint32_t given = is_upper ? largest[low] : largest[low + half];
      largest[low] = max(is_upper ? largest[low + half] : largest[low],
                         __shfl_xor_sync(kAllLanes, given, half * kRowLanes));
    }
  }
  return largest[0];
}

FMHA_DEVICE uint32_t* column_maxima(const Params& params, int array, int element, int key_head) {
  const Float16Copies::Operand& operand = params.copies.operands[array];
  return operand.column_maxima +
         (int64_t{element} * params.key_heads.value() + key_head) * operand.size;
}

// The binary logarithm of the smallest that is not zero. All lanes call this.
FMHA_DEVICE float least_column(const Params& params, int array, int element, int key_head) {
  const uint32_t* const maxima =
      column_maxima(params, array, params.copies.element_of(array, element), key_head);
  uint32_t least = __float_as_uint(INFINITY);
#pragma unroll 4
  for (int column = lane_index(); column < params.copies.operands[array].size;
       column += kWarpSize) {
    if (const uint32_t own = maxima[column]) least = min(least, own);
  }
  return __log2f(__uint_as_float(__reduce_min_sync(kAllLanes, least)));
}

__global__ void __launch_bounds__(Params::kWarps* kWarpSize)
    measure_rows(const __grid_constant__ Params params) {
  Chunk chunk;
  if (!chunk.find(params, blockIdx.x)) return;
  const Float16Copies::Operand& operand = params.copies.operands[chunk.array];
  RowSize sizes[kLaneRows];
  uint32_t least_full_column = ~0u;
  const int own_lane = lane_index() % kRowLanes;
  if (chunk.array == Float16Copies::kDlse) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      if (chunk.is_live[row] && own_lane == 0) sizes[row].add(operand.source[chunk.firsts[row]]);
    }
  } else {
    uint32_t* const maxima = column_maxima(params, chunk.array, chunk.element, chunk.key_head);
    const int copied_size = chunk.array < Float16Copies::kCopied ? operand.size : 0;
#pragma unroll 1
    for (int first = 0; first < operand.size; first += Columns::kCount) {
      const Columns columns(operand, chunk, first);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& fours = columns.fours[half];
#pragma unroll
        for (int index = 0; index < 4 * kLaneRows; ++index)
          sizes[index / 4].add(fours[index / 4][index % 4]);
        const uint32_t largest = column_max(fours, [](uint32_t bits) { return bits; });
        if (const int column = columns.column_of(half); column < copied_size)
          atomicMax(maxima + column + lane_index() / kRowLanes, largest);
        // A zero wraps around, since a column with few entries may be small by chance.
        least_full_column =
            min(least_full_column, column_max(fours, [](uint32_t bits) { return bits - 1; }));
      }
    }
  }
  __syncwarp();

  // Each of a row's first lanes counts one row.
  RowSize own;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    sizes[row].add_up_lanes();
    if (own_lane == row) own = sizes[row];
  }
  const bool is_finite = own.largest < __float_as_uint(INFINITY);
  const bool has_exponent = is_finite && own.squares >= 0x1p-120f && own.squares <= 0x1p120f;
  const uint32_t exponent = has_exponent ? __float_as_uint(own.squares) >> 23 : 0;
  const uint32_t flags = !is_finite                     ? RowNorms::kNonFinite
                         : !has_exponent && own.largest ? RowNorms::kOutOfRange
                                                        : 0;
  const int lowest = __reduce_min_sync(kAllLanes, has_exponent ? exponent : RowNorms::kExponents);
  const int of_column = __reduce_min_sync(kAllLanes, least_full_column) >> 23;
  const RowNorms found = {__reduce_add_sync(kAllLanes, uint32_t{has_exponent}),
                          __reduce_add_sync(kAllLanes, exponent),
                          __reduce_add_sync(kAllLanes, exponent * exponent),
                          __reduce_max_sync(kAllLanes, exponent),
                          uint32_t(RowNorms::kExponents - lowest),
                          uint32_t(max(lowest + 127 - 2 * of_column, 0)),
                          __reduce_or_sync(kAllLanes, flags)};
  // All warps that run at once add to a few cache lines, so each sends as few requests as it can.
  RowNorms& all = operand.norms[chunk.element * params.key_heads.value() + chunk.key_head];
  const int lane = lane_index();
  const auto of_lane = [&](auto first, auto second, auto third) {
    return lane == 0 ? first : lane == 1 ? second : third;
  };
  if (lane < 3) {
    atomicMax(of_lane(&all.highest, &all.lowest_inverted, &all.column_gap),
              of_lane(found.highest, found.lowest_inverted, found.column_gap));
    atomicAdd(of_lane(&all.count, &all.sum, &all.sum_of_squares),
              of_lane(found.count, found.sum, found.sum_of_squares));
  }
  if (lane == 0 && found.flags) atomicOr(&all.flags, found.flags);
}

// It is zero for a head that no scale brings into range.
FMHA_DEVICE float inverse_scale(const Float16Copies& copies, const Chunk& chunk) {
  const int log_scale = copies.log_scale(chunk.array, chunk.element, chunk.key_head);
  const uint32_t flags = copies.norms_of(chunk.array, chunk.element, chunk.key_head).flags;
  const bool is_out_of_range = (flags & RowNorms::kOutOfRange) || abs(log_scale) > 126;
  return is_out_of_range ? 0.f : __int_as_float((127 - log_scale) << 23);
}

// One warp for each key head.
FMHA_DEVICE void choose_scales(const Params& params, int element, int key_head) {
  const Float16Copies& copies = params.copies;
  float least_columns[Float16Copies::kCopied];
#pragma unroll
  for (int array = 0; array < Float16Copies::kCopied; ++array)
    least_columns[array] = least_column(params, array, element, key_head);
  const HeadScales scales = copies.head_scales_of(element, key_head, least_columns);
  if (lane_index() != 0) return;
  copies.head_scales[element * params.key_heads.value() + key_head] = scales;
  if (scales.needs_tf32) atomicAdd(copies.heads_left, 1);
}

__global__ void __launch_bounds__(Params::kWarps* kWarpSize, 5)
    copy_rows(const __grid_constant__ Params params) {
  const Float16Copies& copies = params.copies;
  Chunk chunk;
  // What was measured last is still in L2.
  if (!chunk.find(params, gridDim.x - 1 - blockIdx.x)) return;
  if (chunk.array == Float16Copies::kQuery && chunk.index == 0)
    choose_scales(params, chunk.element, chunk.key_head);
  const Float16Copies::Operand& operand = copies.operands[chunk.array];
#pragma unroll 1
  for (int first = 0; first < operand.size; first += Columns::kCount) {
    const Columns columns(operand, chunk, first);
    asm volatile("" ::: "memory");  // The loads must not wait for those of the factor.
    const float factor = inverse_scale(copies, chunk);
#pragma unroll
    for (int index = 0; index < 2 * kLaneRows; ++index) {
      const int half = index % 2, row = index / 2, column = columns.column_of(half);
      float values[4];
      // Ties must go as they do in the TF32 kernels, which the other pass may run.
#pragma unroll
      for (int each = 0; each < 4; ++each)
        values[each] = __uint_as_float(round_to_tf32(columns.fours[half][row][each] * factor));
      if (chunk.firsts[row] >= 0 && column < operand.size)
        store_rounded(static_cast<Float16*>(operand.copy) + chunk.firsts[row] + column, values);
    }
  }
}

}  // namespace

KernelImage measure_image() { return image_of(&measure_rows, Params::kWarps * kWarpSize); }
KernelImage copy_image() { return image_of(&copy_rows, Params::kWarps * kWarpSize); }

}  // namespace fmha::float16_copies
