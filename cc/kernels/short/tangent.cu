// Forward mode for many short sequences, as in kernels/common/tile/forward/tangent_softmax.cuh. A
// tile has all of a row's keys, so the mean of its logits' tangents is known before P V.
#include "kernels/short/loads.cuh"
#include "kernels/short/softmax.cuh"

namespace fmha::short_attention {
namespace {

// Turns the scores' tangents into those of P, before the row sum divides them. Gives lse's.
template <class Operand>
FMHA_DEVICE float centre(Square& tangents, const Square& probs, const Softmax<Operand>& softmax,
                         float scale, int groups) {
  tangents.scale_rows({scale, scale});
  softmax.fill_hidden(tangents, 0.f);
  float means[kLaneRows] = {};
  for_each_value(groups, [&](int at, int row) {
    means[row] = fmaf(probs.values[at], tangents.values[at], means[row]);
  });
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row)
    means[row] = quad_sum(means[row]) * softmax.inverse_sum(row);
  for_each_value(groups, [&](int at, int row) {
    tangents.values[at] = probs.values[at] * (tangents.values[at] - means[row]);
  });
  return of_kept_row(means);
}

template <class Operand>
__global__ void __launch_bounds__(kWarpgroupThreads,
                                  warps_per_sm(sizeof(Operand), Pass::kTangent) / kWarpgroupWarps)
    short_tangent(const __grid_constant__ Params<ForwardProblem> params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  const ForwardProblem& problem = params.problem;
  const ShortLayout& layout = params.layout;
  const bool has_rows = warp_index() < layout.row_groups;
  const int groups = layout.key_groups;
  Softmax<Operand> softmax(problem, layout);

  const auto run_tile = [&](const ShortTile& tile, const Stage& stage) {
    if (!has_rows) return;
    const auto tangent_of = [&](int operand) { return stage[ShortLayout::kTangents + operand]; };
    const Matrix query = stage[ShortLayout::kQuery], key = stage[ShortLayout::kKey];
    const float scale = problem.scales.at(tile.batch);
    softmax.look_up(tile);
    Square scores = product<Operand>(query, key, groups);
    softmax.run(scores, scale);
    Square tangents = product<Operand>(tangent_of(ShortLayout::kQuery), key, groups);
    tangents = product<Operand>(query, tangent_of(ShortLayout::kKey), groups, tangents);
    const float of_lse = centre(tangents, scores, softmax, scale, groups);

    PackedFragment<Operand, kSide> probs, of_probs;
    probs.round_from(scores), of_probs.round_from(tangents);
    if (problem.options.dropout.seeds) {
      const auto kept = softmax.draw(tile.index);
      kept.clear_others(probs), kept.clear_others(of_probs);
    }

    const Target target = {problem.out_type,
                           problem.out,
                           problem.value_size,
                           {softmax.index_of(tile, 0), softmax.index_of(tile, 1)}};
    const int own_row = kept_row() ? target.rows[1] : target.rows[0];
    if (quad_lane() < kLaneRows && own_row >= 0) problem.lse[own_row] = of_lse;
    __syncwarp();
    const float factor = problem.options.dropout.factor;
    const float factors[] = {softmax.inverse_sum(0) * factor, softmax.inverse_sum(1) * factor};
    const Matrix values = stage[ShortLayout::kValue], of_values = tangent_of(ShortLayout::kValue);
#pragma unroll 1
    for (int column = 0; column < problem.value_size; column += 32) {
      const auto both_products = [&](auto change) {
        Columns sum = multiply(of_probs, values, groups, column, change);
        const Columns other = multiply(probs, of_values, groups, column, change);
#pragma unroll
        for (int at = 0; at < kLaneRows * Columns::kSlots; ++at) sum.values[at] += other.values[at];
        return sum;
      };
      Columns out = both_products(Unchanged{});
      if (__builtin_expect(has_non_finite_values(out, problem.value_size - column), false)) {
        out = both_products([](uint32_t word) { return finite_part<Operand>(word); });
        restore_nan(out, probs, values, groups, column);
        restore_nan(out, probs, of_values, groups, column);
      }
      out.scale_rows(factors);
      target.store<Operand>(out, column);
    }
  };
  for_each_tile(problem, layout, reinterpret_cast<char*>(shared_bytes), run_tile);
}

}  // namespace

KernelImage tangent_image(DataType type) {
  return image_of(type == DataType::kFloat32   ? &short_tangent<Tf32>
                  : type == DataType::kFloat16 ? &short_tangent<Float16>
                                               : &short_tangent<Bfloat16>,
                  kWarpgroupThreads);
}

}  // namespace fmha::short_attention
