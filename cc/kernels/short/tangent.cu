// The short kernels' forward mode, as in kernels/common/tile/forward/tangent_softmax.cuh. A
// tile has one block of keys, so the mean of a row's logits' tangents is known before P V.
#include "kernels/short/kernel.cuh"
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
class Tangent {
 public:
  using Problem = ForwardProblem;
  static constexpr Pass kPass = Pass::kTangent;

  FMHA_DEVICE Tangent(const Params<Problem>& params, char*)
      : problem_(params.problem), layout_(params.layout), softmax_(problem_, layout_) {}

  template <class Stage>
  FMHA_DEVICE void run(const ShortTile& tile, const Stage& stage) {
    const int groups = layout_.key_groups;
    const float scale = problem_.scales.at(tile.batch);
    softmax_.look_up(tile);
    Square scores = {}, tangents = {};
    stage.along_head([&](const Chunk& chunk) { add_scores(scores, tangents, chunk); });
    softmax_.template run<kPass>(scores, scale);
    const float of_lse = centre(tangents, scores, softmax_, scale, groups);

    PackedFragment<Operand, kSide> probs, of_probs;
    probs.round_from(scores), of_probs.round_from(tangents);
    if (problem_.options.dropout.seeds) {
      const auto kept = softmax_.draw(tile);
      kept.clear_others(probs), kept.clear_others(of_probs);
    }

    const Target target =
        softmax_.target(tile, problem_.out_type, problem_.out, problem_.value_size);
    if (const int index = softmax_.lse_index(target); index >= 0) problem_.lse[index] = of_lse;
    __syncwarp();
    const float factor = problem_.options.dropout.factor;
    const float factors[] = {softmax_.inverse_sum(0) * factor, softmax_.inverse_sum(1) * factor};
    stage.along_value([&](const Chunk& chunk) {
      const Matrix values = chunk[ShortLayout::kValue];
      const Matrix of_values = chunk[ShortLayout::kValueTangent];
      target.store<Operand>(values, softmax_.share, [&](int column, int count) {
        const auto both_products = [&](auto change) {
          return multiply(probs, of_values, groups, column, change,
                          multiply_unordered(of_probs, values, groups, column, change));
        };
        Columns out = both_products(Unchanged{});
        if (__builtin_expect(has_non_finite_values(out, count), false)) {
          out = both_products([](uint32_t word) { return finite_part<Operand>(word); });
          restore_nan(out, probs, values, groups, column);
          restore_nan(out, probs, of_values, groups, column);
        }
        out.scale_rows(factors);
        return out;
      });
    });
  }

 private:
  FMHA_DEVICE void add_scores(Square& scores, Square& tangents, const Chunk& chunk) const {
    using Source = KMajor<Operand>;
    const Source queries[] = {Source::left(chunk[ShortLayout::kQuery], softmax_.share),
                              Source::left(chunk[ShortLayout::kQueryTangent], softmax_.share)};
    const Source keys[] = {Source::right(chunk[ShortLayout::kKey]),
                           Source::right(chunk[ShortLayout::kKeyTangent])};
    for_each_step(chunk[ShortLayout::kKey].bytes, layout_.key_groups, [&](int byte, auto count) {
      const auto query = queries[0].load(byte), of_query = queries[1].load(byte);
#pragma unroll
      for (int group = 0; group < count; ++group) {
        const auto key = keys[0].load(byte, group);
        Source::mma(tangents, group, of_query, key);
        Source::mma(scores, group, query, key);
        Source::mma(tangents, group, query, keys[1].load(byte, group));
      }
    });
  }

  const ForwardProblem& problem_;
  const ShortLayout& layout_;
  Softmax<Operand> softmax_;
};

}  // namespace

KernelImage tangent_image(DataType type, bool is_chunked) {
  return image_for<Tangent>(type, is_chunked);
}

}  // namespace fmha::short_attention
