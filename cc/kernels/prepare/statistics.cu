// Starts a backward pass: writes what it needs of each query row, and clears its counts.
#include <cmath>

#include "arch/vectors.cuh"
#include "kernels/prepare/bands.cuh"
#include "tile/fragment.cuh"

namespace fmha::prepare {
namespace {

constexpr int kStatisticsThreads = 4 * kChunkSide;  // A quad for each row.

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

FMHA_DEVICE void clear_sums(const BackwardScratch& scratch, int64_t band) {
  auto* const sums = reinterpret_cast<float4*>(scratch.chunk(band, 0));
#pragma unroll 1
  for (int index = threadIdx.x; index < scratch.band_chunks * kChunkElements / 4;
       index += kStatisticsThreads) {
    sums[index] = {};
  }
}

template <class Element, class Output>
__global__ void __launch_bounds__(kStatisticsThreads)
    backward_statistics(const __grid_constant__ BandParameters parameters) {
  const BackwardProblem& problem = parameters.problem;
  const ForwardProblem& forward = problem.forward;
  const Band band = band_at(parameters, reversed_block(gridDim.x));
  const int row = threadIdx.x / 4, token = band.first_token + row;
  if (problem.clears_sums) clear_sums(problem.scratch, band.index);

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
    // On Hopper, clearing takes the first turn.
    problem.scratch.additions[band.index] = problem.clears_sums && !parameters.is_portable;
    if (blockIdx.x == 0) *problem.scratch.tiles_taken = 0;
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

}  // namespace fmha::prepare
