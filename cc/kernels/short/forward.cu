// The short kernels' forward pass.
#include "arch/atomics.cuh"
#include "kernels/common/tile/lse.cuh"
#include "kernels/short/kernel.cuh"
#include "kernels/short/softmax.cuh"

namespace fmha::short_attention {
namespace {

template <class Operand>
class Forward {
 public:
  using Problem = ForwardProblem;
  static constexpr Pass kPass = Pass::kForward;

  FMHA_DEVICE Forward(const Params<Problem>& params, char*)
      : problem_(params.problem), layout_(params.layout), softmax_(problem_, layout_) {}

  template <class Stage>
  FMHA_DEVICE void run(const ShortTile& tile, const Stage& stage) {
    const int groups = layout_.key_groups;
    softmax_.look_up(tile);
    Square scores = {};
    stage.along_head([&](const Chunk& chunk) {
      add_product<Operand>(scores, chunk[ShortLayout::kQuery], softmax_.share,
                           chunk[ShortLayout::kKey], groups);
    });
    softmax_.template run<kPass>(scores, problem_.scales.at(tile.batch));
    PackedFragment<Operand, kSide> probs;
    probs.round_from(scores);

    const Target target =
        softmax_.target(tile, problem_.out_type, problem_.out, problem_.value_size);
    store_lse(tile, softmax_.lse_index(target));
    // A float32 output may be merged with others. The gradient of that takes their differences, in
    // which an offset of the values must cancel.
    if (problem_.out_type == DataType::kFloat32) softmax_.sum_rounded(probs);
    if (problem_.options.dropout.seeds) softmax_.draw(tile).clear_others(probs);
    const float factor = problem_.options.dropout.factor;
    const float factors[] = {softmax_.inverse_sum(0) * factor, softmax_.inverse_sum(1) * factor};
    stage.along_value([&](const Chunk& chunk) {
      const Matrix values = chunk[ShortLayout::kValue];
      target.store<Operand>(values, softmax_.share, [&](int column, int count) {
        Columns out = multiply(probs, values, groups, column);
        if (__builtin_expect(has_non_finite_values(out, count), false)) {
          out = multiply(probs, values, groups, column, finite_part<Operand>);
          restore_nan(out, probs, values, groups, column);
        }
        out.scale_rows(factors);
        return out;
      });
    });
  }

 private:
  FMHA_DEVICE void store_lse(const ShortTile& tile, int index) const {
    const float row_max = of_kept_row(softmax_.row_max), row_sum = of_kept_row(softmax_.row_sum);
    if (index >= 0) {
      const Lse lse = row_sum == 0.f ? Lse{-INFINITY} : Lse::of(row_max, 1.f, __logf(row_sum));
      problem_.lse[index] = lse.high;
      if (problem_.lse_low) problem_.lse_low[index] = lse.low;
      if (problem_.max_logits.values && row_sum != 0.f)
        atomic_max(problem_.max_logits.values + softmax_.head_of(tile, kept_row()),
                   isnan(row_sum) ? NAN : row_max);
    }
    __syncwarp();
  }

  const ForwardProblem& problem_;
  const ShortLayout& layout_;
  Softmax<Operand> softmax_;
};

}  // namespace

KernelImage forward_image(DataType type, bool is_chunked) {
  return image_for<Forward>(type, is_chunked);
}

}  // namespace fmha::short_attention
