// Measures a float32 call's operands, and then copies them to float16 in their heads' units.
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
    const int length = operand.lengths ? operand.lengths[element] : operand.tokens;
#pragma unroll
    for (int each = 0; each < kLaneRows; ++each) {
      const auto [token, head] = operand.group_heads.divmod(
          index * Params::kWarpRows + each * kRowsAtOnce + lane_index() / kRowLanes);
      const int64_t group =
          (int64_t{element} * operand.tokens + token) * params.key_heads.value() + key_head;
      const int64_t first = (group * operand.group_heads.value() + head) * operand.size;
      firsts[each] = token < operand.tokens ? first : -1;
      is_live[each] = token < min(length, operand.tokens);
    }
    return true;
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

__global__ void __launch_bounds__(Params::kWarps* kWarpSize)
    measure_rows(const __grid_constant__ Params params) {
  Chunk chunk;
  if (!chunk.find(params, blockIdx.x)) return;
  const Float16Copies::Operand& operand = params.copies.operands[chunk.array];
  RowSize sizes[kLaneRows];
  const int own_lane = lane_index() % kRowLanes;
  if (chunk.array == Float16Copies::kDlse) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      if (chunk.is_live[row] && own_lane == 0) sizes[row].add(operand.source[chunk.firsts[row]]);
    }
  } else {
#pragma unroll 2
    for (int column = 4 * own_lane; column < operand.size; column += 4 * kRowLanes) {
      Vector<float, 4> fours[kLaneRows] = {};
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        if (chunk.is_live[row])
          fours[row] = fours[row].load_once(operand.source + chunk.firsts[row] + column);
      }
#pragma unroll
      for (int index = 0; index < 4 * kLaneRows; ++index)
        sizes[index / 4].add(fours[index / 4][index % 4]);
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
  const bool has_level = is_finite && own.squares >= 0x1p-120f && own.squares <= 0x1p120f;
  const uint32_t level = has_level ? __float_as_uint(own.squares) >> 23 : 0;
  const uint32_t flags = !is_finite                  ? RowLevels::kNonFinite
                         : !has_level && own.largest ? RowLevels::kOutOfRange
                                                     : 0;
  const RowLevels found = {__reduce_max_sync(kAllLanes, level),
                           __reduce_max_sync(kAllLanes, has_level ? RowLevels::kLevels - level : 0),
                           __reduce_add_sync(kAllLanes, uint32_t{has_level}),
                           __reduce_or_sync(kAllLanes, flags),
                           __reduce_add_sync(kAllLanes, level),
                           __reduce_add_sync(kAllLanes, level * level)};
  if (lane_index() != 0) return;
  RowLevels& all = operand.levels[chunk.element * params.key_heads.value() + chunk.key_head];
  atomicMax(&all.highest, found.highest), atomicMax(&all.lowest_inverted, found.lowest_inverted);
  atomicAdd(&all.count, found.count);
  atomicAdd(&all.sum, found.sum), atomicAdd(&all.sum_of_squares, found.sum_of_squares);
  if (found.flags) atomicOr(&all.flags, found.flags);
}

__global__ void __launch_bounds__(Params::kWarps* kWarpSize, 8)
    copy_rows(const __grid_constant__ Params params) {
  const Float16Copies& copies = params.copies;
  Chunk chunk;
  // What was measured last is still in L2.
  if (!chunk.find(params, gridDim.x - 1 - blockIdx.x)) return;
  const Float16Copies::Operand& operand = copies.operands[chunk.array];
  const int log_unit = copies.log_unit(chunk.array, chunk.element, chunk.key_head);
  const bool is_out_of_range = (copies.levels_of(chunk.array, chunk.element, chunk.key_head).flags &
                                RowLevels::kOutOfRange) ||
                               abs(log_unit) > 126;
  const float factor = is_out_of_range ? 0.f : __int_as_float((127 - log_unit) << 23);

#pragma unroll 1
  for (int column = lane_index() % kRowLanes * 8; column < operand.size; column += 8 * kRowLanes) {
    Vector<float, 4> fours[kLaneRows][2] = {};
#pragma unroll
    for (int index = 0; index < 2 * kLaneRows; ++index) {
      const float* const first = operand.source + chunk.firsts[index / 2] + column;
      if (chunk.is_live[index / 2])
        fours[index / 2][index % 2] = Vector<float, 4>::load(first + index % 2 * 4);
    }
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float values[8];
      // Ties must go as they do in the TF32 kernels, which the other pass may run.
#pragma unroll
      for (int index = 0; index < 8; ++index)
        values[index] = __uint_as_float(round_to_tf32(fours[row][index / 4][index % 4] * factor));
      if (chunk.firsts[row] >= 0)
        store_rounded(static_cast<Float16*>(operand.copy) + chunk.firsts[row] + column, values);
    }
  }

  if (chunk.array != Float16Copies::kQuery || chunk.index != 0 || lane_index() != 0) return;
  const HeadUnits units = copies.units_of(chunk.element, chunk.key_head);
  copies.units[chunk.element * params.key_heads.value() + chunk.key_head] = units;
  if (units.needs_tf32) atomicAdd(copies.heads_left, 1);
}

}  // namespace

KernelImage measure_image() { return image_of(&measure_rows, Params::kWarps * kWarpSize); }
KernelImage copy_image() { return image_of(&copy_rows, Params::kWarps * kWarpSize); }

}  // namespace fmha::float16_copies
