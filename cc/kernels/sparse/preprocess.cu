// Finds `RowStatistics`. The tensor cores add up delta in the order in which they will add up dP,
// so that the two cancel exactly where one key has all the probability.
#include "kernels/sparse/slice.cuh"

namespace fmha::sparse {
namespace {

template <class Element>
__global__ void __launch_bounds__(kHelperThreads)
    sparse_preprocess(const __grid_constant__ HelperParams params) {
  const SparseBackwardProblem& problem = params.problem;
  const ForwardProblem& attention = problem.forward.attention;
  const int64_t first = (int64_t{blockIdx.x} * kHelperWarps + threadIdx.x / kWarpSize) * kWarpRows;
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

}  // namespace

KernelImage preprocess_image(DataType type) {
  return image_of(
      type == DataType::kFloat16 ? sparse_preprocess<Float16> : sparse_preprocess<Bfloat16>,
      kHelperThreads);
}

}  // namespace fmha::sparse
