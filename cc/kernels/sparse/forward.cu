// The forward pass of top-k attention, for every GPU.
//
// With up to 16 heads to a list, it is bound by the gather.
#include "arch/dependent_launch.cuh"
#include "kernels/sparse/epilogue.cuh"
#include "kernels/sparse/list_walk.cuh"

namespace fmha::sparse {
namespace {

template <class Element, int kCacheBytes>
class ForwardTile {
 public:
  FMHA_DEVICE ForwardTile(const SparseProblem& problem, const SparseTile& tile, const Team& team,
                          Range positions)
      : problem_(problem),
        attention_(problem.attention),
        tile_(tile),
        team_(team),
        walk_(problem, tile, team, positions),
        logits_(Logits::of(problem, tile.element, tile.key_head)) {}

  FMHA_DEVICE void run() {
    const auto query =
        load_slice<Element>(attention_.query, attention_.head_size, tile_.first_row(attention_),
                            tile_.heads, team_.first_column());
    softmax_.set_scale(logits_.factor()), softmax_.reset(true), softmax_.clear();
    walk_.for_each_step([&](const Step& step, int stage) {
      Scores scores[] = {product_of_rows(query, team_.keys(stage))};
      team_.sum(scores);
      find_logits(step, stage, scores[0]);
      add_weighted_rows(out_, compute_probs(stage, scores[0]), team_.values(stage),
                        attention_.value_size - team_.first_column());
    });
    store();
  }

 private:
  using Scores = Fragment<kStepKeys>;
  using Probs = PackedFragment<Element, kStepKeys>;
  static constexpr int kSlots = Scores::kSlots;

  static FMHA_DEVICE bool is_by_row(const BlockScales& scales) {
    return kCacheBytes == 1 && scales.is_by_row;
  }

  static FMHA_DEVICE void scale_columns(const float* scales, Scores& scores) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float scale = scales[column_of_slot(slot, quad_lane())];
      scores.at(0, slot) *= scale, scores.at(1, slot) *= scale;
    }
  }

  FMHA_DEVICE void find_logits(const Step& step, int stage, Scores& scores) {
    if (is_by_row(attention_.key_scales)) scale_columns(team_.scales(stage), scores);
    logits_.reduce(scores);
    if (problem_.slopes) add_alibi(step, scores);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!step.lists_slot(slot)) scores.at(0, slot) = scores.at(1, slot) = -INFINITY;
    }
  }

  FMHA_DEVICE void add_alibi(const Step& step, Scores& scores) const {
    const float* const slopes =
        problem_.slopes + int64_t{tile_.element} * attention_.query_heads + tile_.first_head;
    const float distance = __fdividef(fabsf(walk_.list().position - step.key), logits_.factor());
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float slope = row_in_warp(row) < tile_.heads ? slopes[row_in_warp(row)] : 0.f;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        scores.at(row, slot) -=
            slope * __shfl_sync(kAllLanes, distance, column_of_slot(slot, quad_lane()));
    }
  }

  FMHA_DEVICE Probs compute_probs(int stage, Scores& scores) {
    Probs probs;
    if (!is_by_row(attention_.value_scales) && softmax_.try_stale_max(scores, probs)) return probs;
    RowFactors rescale;
    softmax_.update(scores, rescale);
    if (is_by_row(attention_.value_scales)) {
      scale_columns(team_.scales(stage) + kStepKeys, scores);
      update_units(scores, rescale);
    }
    if (any_lane(rescale.of_row[0] != 1.f || rescale.of_row[1] != 1.f))
      out_.scale_rows(rescale.of_row);
    probs.round_from(scores);
    softmax_.add_rounded(probs);
    return probs;
  }

  // P times the values' scales may have any size. So O counts in units of the largest so far.
  FMHA_DEVICE void update_units(Scores& weights, RowFactors& rescale) {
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

  FMHA_DEVICE void store() {
    RowSummary summary = softmax_.summarize(logits_.factor());
    if (is_by_row(attention_.value_scales)) summary.scale_output(of_kept_row(units_));
    const int column = team_.first_column();
    finish_row(problem_, tile_, row_in_warp(kept_row()), walk_.list().has_sequence,
               walk_.saw_bad_page(), summary, column == 0);
    if (kCacheBytes == 2 && attention_.sums_rounded_probs) {
      store_output<Element, true>(problem_, tile_, summary, out_, 0, column);
    } else {
      store_output<Element, false>(problem_, tile_, summary, out_, 0, column);
    }
  }

  const SparseProblem& problem_;
  const ForwardProblem& attention_;
  const SparseTile tile_;
  const Team& team_;
  ListWalk<Element, kCacheBytes> walk_;
  const Logits logits_;
  OnlineSoftmax<Element, false, kCacheBytes == 2 ? RoundedSums::kByLanes : RoundedSums::kNone>
      softmax_;
  float units_[kLaneRows] = {};
  Fragment<kSliceColumns> out_ = {};
};

template <class Element, int kCacheBytes>
__global__ void __launch_bounds__(kForwardWarpsPerSm* kWarpSize, 1)
    sparse_forward(const __grid_constant__ ForwardParams params) {
  allow_next_kernel();
  const Team team(params.problem.attention);
  const SparseTile tile = team.share_of(params.scheduler.tile_at(blockIdx.x));
  const int positions = params.problem.lists.positions();
  ForwardTile<Element, kCacheBytes>(params.problem, tile, team,
                                    params.scheduler.share_of<kStepKeys>(positions, tile.split))
      .run();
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
