// The kernels before and after a backward kernel. A block takes one band of 64 query rows.
#include <cmath>

#include "arch/vectors.cuh"
#include "kernels/prepare/instances.h"
#include "tile/store.cuh"

namespace fmha::prepare {
namespace {

constexpr int kStatisticsThreads = 4 * kChunkSide;  // A quad for each row.

struct Band {
  int batch, head, first_token;
  int64_t index;
};

// The last come first, since what the kernel before wrote last is still in L2.
FMHA_DEVICE int reversed_block() { return gridDim.x - 1 - blockIdx.x; }

// Neighbouring numbers are for neighbouring heads, whose rows lie side by side in memory.
FMHA_DEVICE Band band_at(const BandParameters& parameters, int number) {
  const auto [batch_and_band, head] = parameters.query_heads.divide(number);
  const auto [batch, band] = parameters.head_bands.divide(batch_and_band);
  return {batch, head, band * kChunkSide, parameters.problem.band_index(batch, head, band)};
}

// A lane's share of the dot product of two rows. All loads start before the first is used.
template <class Element, class Output>
FMHA_DEVICE float partial_dot(const Element* gradient, const Output* out, int size) {
  constexpr int kOutCount = 16 / sizeof(Output), kInFlight = 4;
  float sum = 0.f;
  for (int first = quad_lane() * 8; first < size; first += kInFlight * 32) {
    Vector<Element, 8> gradients[kInFlight] = {};
    Vector<Output, kOutCount> outs[kInFlight][8 / kOutCount] = {};
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const int column = first + index * 32;
      if (column >= size) continue;
      gradients[index] = Vector<Element, 8>::load_once(gradient + column);
#pragma unroll
      for (int part = 0; part < 8 / kOutCount; ++part) {
        outs[index][part] = Vector<Output, kOutCount>::load_once(out + column + part * kOutCount);
      }
    }
#pragma unroll
    for (int each = 0; each < kInFlight * 8; ++each) {
      const int index = each / 8, element = each % 8;
      sum = fmaf(gradients[index][element], outs[index][element / kOutCount][element % kOutCount],
                 sum);
    }
  }
  return sum;
}

template <class Element, class Output>
__global__ void __launch_bounds__(kStatisticsThreads)
    backward_statistics(const __grid_constant__ BandParameters parameters) {
  const BackwardProblem& problem = parameters.problem;
  const ForwardProblem& forward = problem.forward;
  const Band band = band_at(parameters, reversed_block());
  const int row = threadIdx.x / 4, token = band.first_token + row;

  float lse = -INFINITY, delta = 0.f;
  if (token < problem.live_queries(band.batch)) {
    const int64_t index = forward.row_index(band.batch, token, band.head);
    lse = forward.lse[index];
    const float lse_gradient =
        problem.lse_gradient && quad_lane() == 0 ? problem.lse_gradient[index] : 0.f;
    delta =
        partial_dot(static_cast<const Element*>(problem.out_gradient) + index * forward.value_size,
                    static_cast<const Output*>(forward.out) + index * forward.value_size,
                    forward.value_size) -
        lse_gradient;
  }
  delta = quad_sum(delta);
  BandStatistics& statistics = problem.scratch.statistics[band.index];
  if (quad_lane() == 0) {
    // A row that sees nothing has weights of zero, whatever its gradients hold.
    statistics.shifts[statistic_index(row)] =
        lse == -INFINITY ? INFINITY : lse * parameters.shift_unit;
    statistics.deltas[statistic_index(row)] = lse == -INFINITY ? 0.f : delta;
  }
  if (threadIdx.x == 0) {
    const ScoreOptions& options = forward.options;
    const int head = band.batch * forward.query_heads + band.head;
    statistics.seed = options.dropout.seeds ? options.dropout.seeds[head] : HeadSeed{};
    statistics.slope = options.slopes ? options.slopes[head] : 0.f;
    statistics.unused = 0.f;
    problem.scratch.additions[band.index] = 0;
    if (blockIdx.x == 0) *problem.scratch.tiles_taken = 0;
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarpgroupThreads, 8)
    backward_query_gradient(const __grid_constant__ BandParameters parameters) {
  const BackwardProblem& problem = parameters.problem;
  const ForwardProblem& forward = problem.forward;
  const auto [number, panel] = parameters.band_chunks.divide(reversed_block());
  const Band band = band_at(parameters, number);
  const int first_token = band.first_token + threadIdx.x / kWarpThreads * kWarpRows;
  const auto is_empty = [&](int row) {
    const int token = first_token + row_in_warp(row);
    if (!problem.sights.exist()) return !problem.sees_a_key(band.batch, token);
    const int64_t first_band = band.index & -int64_t{parameters.block_bands};
    return (!parameters.is_portable && problem.scratch.additions[first_band] == 0) ||
           problem.bounds(band.batch).keys_of_live(token).empty();
  };
  const bool empty[kLaneRows] = {is_empty(0), is_empty(1)};

  // No tile has written the sums of a band that sees nothing.
  Fragment<kChunkSide> sums = {};
  if (parameters.is_portable) {
    const float* source = problem.scratch.chunk(band.index, panel) + threadIdx.x;
#pragma unroll
    for (int index = 0; index < kChunkSide / 2; ++index)
      sums.values[index] = source[index * kWarpgroupThreads];
  } else if (!empty[0] || !empty[1]) {
    const auto* source = reinterpret_cast<const float4*>(problem.scratch.chunk(band.index, panel));
#pragma unroll
    for (int group = 0; group < kChunkSide / 8; ++group) {
      const float4 four = source[group * kWarpgroupThreads + threadIdx.x];
      float* values = sums.values + 4 * group;
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
  }
  const float factor = forward.scales.values ? 1.f : forward.scales.constant;
  sums.scale_rows({factor, factor});
  sums.clear_rows(empty);

#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int token = first_token + row_in_warp(row);
    const int64_t first =
        forward.row_index(band.batch, token, band.head) * forward.head_size + panel * kChunkSide;
    const int columns = token < forward.queries ? forward.head_size - panel * kChunkSide : 0;
    store_row<Element>(problem.query_gradient_type, problem.query_gradient, first, columns, sums,
                       row);
  }
}

template <class Element>
KernelImage statistics_image_for(DataType out_type) {
  return image_of(out_type == DataType::kFloat32 ? &backward_statistics<Element, float>
                                                 : &backward_statistics<Element, Element>,
                  kStatisticsThreads);
}

}  // namespace

KernelImage statistics_image(const ForwardProblem& problem) {
  return problem.input_type == DataType::kFloat16
             ? statistics_image_for<Float16>(problem.out_type)
             : statistics_image_for<Bfloat16>(problem.out_type);
}

KernelImage query_gradient_image(const ForwardProblem& problem) {
  return image_of(problem.input_type == DataType::kFloat16 ? &backward_query_gradient<Float16>
                                                           : &backward_query_gradient<Bfloat16>,
                  kWarpgroupThreads);
}

}  // namespace fmha::prepare
