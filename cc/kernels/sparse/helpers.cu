// The small kernels before and after those of top-k attention.
#include <cfloat>

#include "arch/block_scan.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "kernels/common/tile/lse.cuh"
#include "kernels/sparse/key_sums.cuh"
#include "kernels/sparse/slice.cuh"

namespace fmha::sparse {
namespace {

constexpr int kThreads = kHelperWarps * kWarpSize;

FMHA_DEVICE int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * kHelperWarps + threadIdx.x / kWarpSize;
}

// Fills `ResolvedLists`. The scheduler has a tile for each list.
__global__ void __launch_bounds__(kThreads)
    sparse_resolve(const __grid_constant__ ForwardParams params) {
  allow_next_kernel();
  constexpr int kEach = 8;  // A thread's loads overlap.
  const KeyList list(params.problem, params.scheduler.tile_at(blockIdx.x));
  const int end = list.visible.empty() ? 0 : params.resolved.positions;
  int* const target = params.resolved.rows_of(blockIdx.x);
  int count = 0, has_bad_page = false;
  for (int first = 0; first < end; first += kThreads * kEach) {
    int keys[kEach], rows[kEach], own = 0;
#pragma unroll
    for (int index = 0; index < kEach; ++index) {
      const int position = end - 1 - (first + threadIdx.x * kEach + index);
      keys[index] = list.key_at(position, list.entry_at(position, {0, end}));
    }
#pragma unroll
    for (int index = 0; index < kEach; ++index) rows[index] = list.row_of(keys[index]);
#pragma unroll
    for (int index = 0; index < kEach; ++index) {
      own += rows[index] != KeyList::kNone;
      has_bad_page |= keys[index] != KeyList::kNone && rows[index] == KeyList::kNone;
    }
    const Scan<int> scan = block_inclusive_scan(own);
    int place = count + scan.inclusive - own;
#pragma unroll
    for (const int row : rows) {
      if (row != KeyList::kNone) target[place++] = row;
    }
    count += scan.total;
    has_bad_page = __syncthreads_or(has_bad_page);
  }
  if (threadIdx.x == 0)
    params.resolved.headers[blockIdx.x] = {count, list.has_sequence, has_bad_page != 0};
}

// Merges the partials of split lists. Lane `i` knows the weight of split `i`.
__global__ void __launch_bounds__(kThreads)
    sparse_combine(const __grid_constant__ ForwardParams params) {
  static_assert(SparseProblem::kMaxSplits == kWarpSize);
  const SparseProblem& problem = params.problem;
  const ForwardProblem& attention = problem.attention;
  const int slices = ceil_div(attention.value_size, kSliceColumns), rows = problem.rows();
  const int row = int(warp_in_grid()) / slices, slice = int(warp_in_grid()) % slices;
  wait_for_prior_kernel();
  if (row >= rows) return;
  const int splits = params.scheduler.splits();
  const Partials partials = Partials::of(problem, splits);
  const int own = lane_index() * rows + row;
  const Lse lse =
      lane_index() < splits ? Lse{partials.lse[own], partials.lse_low[own]} : Lse{-INFINITY};
  Lse largest = max_lse(Lse{-FLT_MAX}, lse);
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    largest = max_lse(largest, shuffled(largest, [&](uint32_t word) {
                        return __shfl_xor_sync(kAllLanes, word, bit);
                      }));
  }
  largest = from_lane(largest, 0);
  const float weight = lse.high == -INFINITY ? 0.f : __expf(lse - largest);
  const float total = from_lane(warp_inclusive_scan(weight), kWarpSize - 1);
  const float share = total == 0.f ? 0.f : __fdividef(weight, total);
  if (slice == 0 && lane_index() == 0) attention.lse[row] = (largest + __logf(total)).high;

  const int column = slice * kSliceColumns + 4 * lane_index();
  const bool exists = column < attention.value_size;
  float sums[4] = {};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const int64_t index = (int64_t{split} * rows + row) * attention.value_size;
    const auto part = Vector<float, 4>::load_once(partials.out + index + (exists ? column : 0));
    const float factor = __shfl_sync(kAllLanes, share, split);
#pragma unroll
    for (int each = 0; each < 4; ++each) sums[each] = fmaf(factor, part[each], sums[each]);
  }
  if (exists) {
    store_rounded(attention.out_type, attention.out, int64_t{row} * attention.value_size + column,
                  sums);
  }
}

// Finds `RowStatistics`. The tensor cores add up delta in the order in which they will add up dP,
// so that the two cancel exactly where one key has all the probability.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    sparse_preprocess(const __grid_constant__ HelperParams params) {
  const SparseBackwardProblem& problem = params.problem;
  const ForwardProblem& attention = problem.forward.attention;
  const int64_t first = warp_in_grid() * kWarpRows;
  const int rows = clamp<int64_t>(problem.forward.rows() - first, 0, kWarpRows);
  Fragment<16> products = {};
  float lows[kLaneRows] = {};
#pragma unroll 1
  for (int column = 0; column < attention.value_size; column += kSliceColumns) {
    auto dout = load_slice<Element>(problem.dout, attention.value_size, first, rows, column);
    auto out = load_slice<Element>(attention.out, attention.value_size, first, rows, column);
    auto low = load_slice<Bfloat16>(attention.out_low, attention.value_size, first, rows, column);
#pragma unroll
    for (int index = 0; index < kSliceColumns / 2; ++index) {
      const int row = index % kLaneRows, slot = index / kLaneRows;
      lows[row] += dout.value_at(row, slot) * low.value_at(row, slot);
    }
    Fragment<16> own = params.sums_by_slice ? Fragment<16>{} : products;
#pragma unroll
    for (int index = 0; index < kSliceColumns / 8; ++index) {
      const int row = index % kLaneRows, pair = index / kLaneRows * 2;
      mma_m16n8k16<Element>(own.values + 4 * row, &dout.at(0, pair), out.at(row, pair),
                            out.at(row, pair + 1));
    }
#pragma unroll
    for (int index = 0; index < 8; ++index)
      products.values[index] =
          own.values[index] + (params.sums_by_slice ? products.values[index] : 0.f);
  }
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const float low = quad_sum(lows[row]);
    const int64_t index = first + row_in_warp(row);
    // The lane that has the diagonal.
    if (row_in_warp(row) >= rows || quad_lane() != row_in_warp(0) / 2) continue;
    problem.statistics[index] = {
        attention.lse[index], attention.lse_low[index],
        row_in_warp(0) % 2 ? products.at(row, 2 * row + 1) : products.at(row, 2 * row),
        low - (problem.dlse ? problem.dlse[index] : 0.f)};
  }
}

// Rounds `KeySums` into dK and dV.
__global__ void __launch_bounds__(kThreads)
    sparse_postprocess(const __grid_constant__ HelperParams params) {
  const SparseBackwardProblem& problem = params.problem;
  const KeySums& sums = problem.sums;
  const int64_t row = warp_in_grid();
  if (row >= problem.key_rows()) return;
  const bool has_integers = sums.mode == KeySums::Mode::kAddIntegers;
  for (int own = 4 * lane_index(); own < sums.columns; own += 4 * kWarpSize) {
    const bool is_dv = own >= sums.key_columns;
    const int column = own - is_dv * sums.key_columns;
    const int size =
        is_dv ? problem.forward.attention.value_size : problem.forward.attention.head_size;
    if (column >= size) continue;
    const int exponent = has_integers ? exponent_of(sums.largest[2 * row + is_dv]) : 0;
    const float unit = exponent == 0xff ? NAN : __uint_as_float(exponent - kIntegerBits << 23);
    float values[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      // Which 16 columns it was added with, by which lane of the quad, and as which slot.
      const int at = own + index;
      const int first = at / 16 * 16, lane = at / 2 % 4, slot = at / 8 % 2 * 2 + at % 2;
      const int64_t start = row * sums.columns + first;
      values[index] = has_integers
                          ? unit * static_cast<const int64_t*>(sums.words)[start + 4 * slot + lane]
                          : static_cast<const float*>(sums.words)[start + 4 * lane + slot];
    }
    store_rounded(problem.dkv_type, is_dv ? problem.dv : problem.dk, row * size + column, values);
  }
}

}  // namespace

KernelImage resolve_image() { return image_of(sparse_resolve, kThreads); }
KernelImage combine_image() { return image_of(sparse_combine, kThreads); }
KernelImage postprocess_image() { return image_of(sparse_postprocess, kThreads); }

KernelImage preprocess_image(DataType type) {
  return image_of(
      type == DataType::kFloat16 ? sparse_preprocess<Float16> : sparse_preprocess<Bfloat16>,
      kThreads);
}

}  // namespace fmha::sparse
