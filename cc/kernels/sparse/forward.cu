// The forward pass of top-k attention, for every GPU.
//
// With up to 16 heads to a list, it is bound by the gather. So each warp always has its next keys
// or its next values on their way.
#include "arch/vectors.cuh"
#include "kernels/sparse/epilogue.cuh"
#include "kernels/sparse/team.cuh"

namespace fmha::sparse {
namespace {

template <class Element, int kCacheBytes>
class ForwardTile {
 public:
  FMHA_DEVICE ForwardTile(const SparseProblem& problem, const SparseTile& tile, const Team& team)
      : problem_(problem),
        attention_(problem.attention),
        tile_(tile),
        team_(team),
        list_(problem, tile),
        logits_(Logits::of(problem, tile.element, tile.key_head)),
        key_rows_(StoredRows::of(attention_, attention_.key_batch, tile.element, tile.key_head)),
        value_rows_(
            StoredRows::of(attention_, attention_.value_batch, tile.element, tile.key_head)) {}

  FMHA_DEVICE void run(Range positions) {
    const int slice = team_.slice();
    const Slice query = SliceReader<2, kCacheBytes>(attention_.query, attention_.head_size,
                                                    {tile_.first_row(attention_), 1}, slice)
                            .load_first(tile_.heads);
    const Reader key_reader(attention_.key, attention_.head_size, key_rows_, slice);
    const Reader value_reader = Reader::of_values(attention_, value_rows_, slice);
    softmax_.set_scale(logits_.factor()), softmax_.reset(true), softmax_.clear();

    ListWalk walk(list_, positions);
    Step step = walk.next();
    Slice keys, values;
    key_reader.load(step.rows, keys), value_reader.load(step.rows, values);
#pragma unroll 1
    while (step.exists()) {
      const Step next = walk.next();
      const float key_scale = scale_of(attention_.key_scales, key_rows_, step);
      const float value_scale = scale_of(attention_.value_scales, value_rows_, step);
      if (kCacheBytes == 1) widen<Element>(attention_.key_type, keys);
      Fragment<kStepKeys> scores = product_of_rows<Element>(query, keys);
      key_reader.load(next.rows, keys);
      team_.sum(scores);
      find_logits(step, key_scale, scores);
      const Probs probs = compute_probs(value_scale, scores);
      if (kCacheBytes == 1) widen<Element>(attention_.value_type, values);
      add_weighted_rows(out_, probs, values, attention_.value_size - team_.first_column());
      value_reader.load(next.rows, values);
      step = next;
    }
    store(walk.saw_bad_page());
  }

 private:
  using Reader = SliceReader<kCacheBytes>;
  using Probs = PackedFragment<Element, kStepKeys>;
  static constexpr int kSlots = Fragment<kStepKeys>::kSlots;

  static FMHA_DEVICE bool is_by_row(const BlockScales& scales) {
    return kCacheBytes == 1 && scales.is_by_row;
  }

  static FMHA_DEVICE float scale_of(const BlockScales& scales, StoredRows rows, const Step& step) {
    return is_by_row(scales) && step.row >= 0 ? scales.values[rows.first + step.row] : 0.f;
  }

  static FMHA_DEVICE void scale_columns(float of_column, Fragment<kStepKeys>& scores) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float scale = Step::at_slot(of_column, slot);
      scores.at(0, slot) *= scale, scores.at(1, slot) *= scale;
    }
  }

  FMHA_DEVICE void find_logits(const Step& step, float key_scale, Fragment<kStepKeys>& scores) {
    if (is_by_row(attention_.key_scales)) scale_columns(key_scale, scores);
    logits_.reduce(scores);
    if (problem_.slopes) add_alibi(step, scores);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!step.lists_slot(slot)) scores.at(0, slot) = scores.at(1, slot) = -INFINITY;
    }
  }

  FMHA_DEVICE void add_alibi(const Step& step, Fragment<kStepKeys>& scores) const {
    const float* const slopes =
        problem_.slopes + int64_t{tile_.element} * attention_.query_heads + tile_.first_head;
    const float distance = __fdividef(fabsf(list_.position - step.key), logits_.factor());
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float slope = slopes[min(row_in_warp(row), tile_.heads - 1)];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        scores.at(row, slot) -= slope * Step::at_slot(distance, slot);
    }
  }

  FMHA_DEVICE Probs compute_probs(float value_scale, Fragment<kStepKeys>& scores) {
    RowFactors rescale;
    softmax_.update(scores, rescale);
    if (is_by_row(attention_.value_scales)) {
      scale_columns(value_scale, scores);
      update_units(scores, rescale);
    }
    if (any_lane(rescale.of_row[0] != 1.f || rescale.of_row[1] != 1.f))
      out_.scale_rows(rescale.of_row);
    Probs probs;
    probs.round_from(scores);
    softmax_.add_rounded(probs);
    return probs;
  }

  // P times the values' scales may have any size. So O counts in units of the largest so far.
  FMHA_DEVICE void update_units(Fragment<kStepKeys>& weights, RowFactors& rescale) {
    float inverses[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float largest = 0x1p-110f;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        largest = fmaxf(largest, fabsf(weights.at(row, slot)));
      const float old = units_[row] * rescale.of_row[row];
      units_[row] = fmaxf(old, quad_max(largest) * 0x1p-10f);
      inverses[row] = __fdividef(1.f, units_[row]);
      rescale.of_row[row] = old == units_[row] ? 1.f : old * inverses[row];
    }
    weights.scale_rows(inverses);
  }

  FMHA_DEVICE void store(bool has_bad_page) {
    RowSummary summary = softmax_.summarize(logits_.factor());
    if (is_by_row(attention_.value_scales)) summary.scale_output(of_kept_row(units_));
    finish_row(problem_, tile_, row_in_warp(kept_row()), list_.has_sequence, has_bad_page, summary,
               team_.slice() == 0);
    const RowFactors factors = output_factors(summary, out_);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const OutputRemainder remainder(summary, row);
      const int64_t first =
          (first_output_row(problem_, tile_) + row_in_warp(row)) * attention_.value_size +
          team_.first_column();
      const int columns =
          row_in_warp(row) < tile_.heads ? attention_.value_size - team_.first_column() : 0;
      for_each_chunk<kCacheBytes>(out_, row, columns, [&](const float (&sums)[8], int column) {
        store_chunk(first + column, sums, factors.of_row[row], remainder);
      });
    }
  }

  FMHA_DEVICE void store_chunk(int64_t index, const float (&sums)[8], float factor,
                               const OutputRemainder& remainder) const {
    const bool is_precise = kCacheBytes == 2 && attention_.sums_rounded_probs;
    float values[8];
    if (attention_.out_type == DataType::kFloat32) {
#pragma unroll
      for (int each = 0; each < 8; ++each)
        values[each] = is_precise ? remainder.quotient(sums[each]) : sums[each] * factor;
      return store_rounded(static_cast<float*>(attention_.out) + index, values);
    }
#pragma unroll
    for (int each = 0; each < 8; ++each) values[each] = sums[each] * factor;
    store_rounded(static_cast<Element*>(attention_.out) + index, values);
    if (is_precise) {
#pragma unroll
      for (int each = 0; each < 8; ++each)
        values[each] = remainder.of(sums[each], float(Element(values[each])));
      store_rounded(static_cast<Bfloat16*>(attention_.out_low) + index, values);
    }
  }

  const SparseProblem& problem_;
  const ForwardProblem& attention_;
  const SparseTile tile_;
  Team team_;
  const KeyList list_;
  const Logits logits_;
  const StoredRows key_rows_, value_rows_;
  OnlineSoftmax<Element, false, kCacheBytes == 2 ? RoundedSums::kByLanes : RoundedSums::kNone>
      softmax_;
  float units_[kLaneRows] = {};
  Fragment<kSliceColumns> out_ = {};
};

template <class Element, int kCacheBytes>
__global__ void __launch_bounds__(kMaxCtaWarps* kWarpSize, 1)
    sparse_forward(const __grid_constant__ ForwardParams params) {
  const Team team(params.problem.attention);
  if (team.tile_index() >= params.scheduler.count()) return;
  const SparseTile tile = params.scheduler.tile_at(team.tile_index());
  ForwardTile<Element, kCacheBytes>(params.problem, tile, team)
      .run(params.scheduler.share_of<kStepKeys>(params.problem.lists.positions(), tile.split));
}

}  // namespace

KernelImage forward_image(DataType type, bool has_8_bit_cache) {
  const bool is_half = type == DataType::kFloat16;
  return image_of(has_8_bit_cache
                      ? (is_half ? sparse_forward<Float16, 1> : sparse_forward<Bfloat16, 1>)
                      : (is_half ? sparse_forward<Float16, 2> : sparse_forward<Bfloat16, 2>),
                  0);
}

}  // namespace fmha::sparse
