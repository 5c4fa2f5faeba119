// Rounds `DkvAccum` into dK and dV.
#include "arch/vectors.cuh"
#include "kernels/sparse/dkv_accum.cuh"

namespace fmha::sparse {
namespace {

__global__ void __launch_bounds__(kHelperThreads)
    sparse_postprocess(const __grid_constant__ HelperParams params) {
  const SparseBackwardProblem& problem = params.problem;
  const DkvAccum& accum = problem.accum;
  const int64_t row = int64_t{blockIdx.x} * kHelperWarps + threadIdx.x / kWarpSize;
  if (row >= problem.key_rows()) return;
  const bool has_integers = accum.mode == DkvAccum::Mode::kAddIntegers;
  for (int own = 4 * lane_index(); own < accum.columns; own += 4 * kWarpSize) {
    const bool is_dv = own >= accum.key_columns;
    const int column = own - is_dv * accum.key_columns;
    const int size =
        is_dv ? problem.forward.attention.value_size : problem.forward.attention.head_size;
    if (column >= size) continue;
    const int exponent = has_integers ? exponent_of(accum.largest[2 * row + is_dv]) : 0;
    const float unit = exponent == 0xff ? NAN : __uint_as_float(exponent - kIntegerBits << 23);
    float values[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      // Which 16 columns it was added with, by which lane of the quad, and as which slot.
      const int at = own + index;
      const int first = at / 16 * 16, lane = at / 2 % 4, slot = at / 8 % 2 * 2 + at % 2;
      const int64_t start = row * accum.columns + first;
      values[index] = has_integers
                          ? unit * static_cast<const int64_t*>(accum.words)[start + 4 * slot + lane]
                          : static_cast<const float*>(accum.words)[start + 4 * lane + slot];
    }
    store_rounded(problem.dkv_type, is_dv ? problem.dv : problem.dk, row * size + column, values);
  }
}

}  // namespace

KernelImage postprocess_image() { return image_of(sparse_postprocess, kHelperThreads); }

}  // namespace fmha::sparse
