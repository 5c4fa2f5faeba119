// The forward kernel for many short sequences. It is bound by memory: each CTA has a warp for every
// 16 rows, and an SM runs as many CTAs as fit.
#include "arch/atomics.cuh"
#include "kernels/common/tile/lse.cuh"
#include "kernels/short/loads.cuh"
#include "kernels/short/softmax.cuh"

namespace fmha::short_attention {
namespace {

template <class Operand>
FMHA_DEVICE void store_lse(const ForwardProblem& problem, const Softmax<Operand>& softmax,
                           int row_index, int tile) {
  const float row_max = of_kept_row(softmax.row_max), row_sum = of_kept_row(softmax.row_sum);
  if (quad_lane() < kLaneRows && row_index >= 0) {
    const Lse lse = row_sum == 0.f ? Lse{-INFINITY} : Lse::of(row_max, 1.f, __logf(row_sum));
    problem.lse[row_index] = lse.high;
    if (problem.lse_low) problem.lse_low[row_index] = lse.low;
    if (problem.max_logits.values && row_sum != 0.f)
      atomic_max(problem.max_logits.values + softmax.head_of(tile, kept_row()),
                 isnan(row_sum) ? NAN : row_max);
  }
  __syncwarp();
}

template <class Operand>
__global__ void __launch_bounds__(kWarpgroupThreads,
                                  warps_per_sm(sizeof(Operand), Pass::kForward) / kWarpgroupWarps)
    short_forward(const __grid_constant__ Params<ForwardProblem> params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  const ForwardProblem& problem = params.problem;
  const ShortLayout& layout = params.layout;
  const bool has_rows = warp_index() < layout.row_groups;
  Softmax<Operand> softmax(problem, layout);

  const auto run_tile = [&](const ShortTile& tile, const Stage& stage) {
    if (!has_rows) return;
    softmax.look_up(tile);
    Square scores =
        product<Operand>(stage[ShortLayout::kQuery], stage[ShortLayout::kKey], layout.key_groups);
    softmax.run(scores, problem.scales.at(tile.batch));
    PackedFragment<Operand, kSide> probs;
    probs.round_from(scores);
    if (problem.options.dropout.seeds) softmax.draw(tile.index).clear_others(probs);

    const Target target = {problem.out_type,
                           problem.out,
                           problem.value_size,
                           {softmax.index_of(tile, 0), softmax.index_of(tile, 1)}};
    store_lse(problem, softmax, kept_row() ? target.rows[1] : target.rows[0], tile.index);
    const float factor = problem.options.dropout.factor;
    const float factors[] = {softmax.inverse_sum(0) * factor, softmax.inverse_sum(1) * factor};
    const Matrix values = stage[ShortLayout::kValue];
#pragma unroll 1
    for (int column = 0; column < problem.value_size; column += 32) {
      Columns out = multiply(probs, values, layout.key_groups, column);
      if (__builtin_expect(has_non_finite_values(out, problem.value_size - column), false)) {
        out = multiply(probs, values, layout.key_groups, column, finite_part<Operand>);
        restore_nan(out, probs, values, layout.key_groups, column);
      }
      out.scale_rows(factors);
      target.store<Operand>(out, column);
    }
  };
  for_each_tile(problem, layout, reinterpret_cast<char*>(shared_bytes), run_tile);
}

}  // namespace

KernelImage forward_image(DataType type) {
  return image_of(type == DataType::kFloat32   ? &short_forward<Tf32>
                  : type == DataType::kFloat16 ? &short_forward<Float16>
                                               : &short_forward<Bfloat16>,
                  kWarpgroupThreads);
}

}  // namespace fmha::short_attention
