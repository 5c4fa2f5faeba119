// The backward pass of top-k attention, for every GPU. It goes through each query's list as the
// forward pass does, keeps dQ in registers, and adds to dK and dV unless dkv.cu does.
#include "kernels/sparse/dkv_accum.cuh"
#include "kernels/sparse/epilogue.cuh"
#include "kernels/sparse/list_walk.cuh"

namespace fmha::sparse {
namespace {

template <class Element>
class BackwardTile {
 public:
  FMHA_DEVICE BackwardTile(const SparseBackwardProblem& problem, const SparseTile& tile,
                           const Team& team)
      : problem_(problem),
        attention_(problem.forward.attention),
        tile_(tile),
        team_(team),
        walk_(problem.forward, tile, team, {0, problem.forward.lists.positions()}),
        query_(rows_of(attention_.query, attention_.head_size)),
        dout_(rows_of(problem.dout, attention_.value_size)) {}

  FMHA_DEVICE void run() {
    const Logits logits = Logits::of(problem_, tile_.element);
    const RowStatistics statistics[] = {statistics_of(problem_, tile_, row_in_warp(0)),
                                        statistics_of(problem_, tile_, row_in_warp(1))};
    walk_.for_each_step([&](const Step& step, int stage) {
      Fragment<kStepKeys> products[] = {product_of_rows(query_, team_.keys(stage)),
                                        product_of_rows(dout_, team_.values(stage))};
      team_.sum(products);
      auto& [scores, dp] = products;
      logits.reduce(scores);
#pragma unroll
      for (int index = 0; index < kStepKeys / 2; ++index) {
        const int row = index % kLaneRows, slot = index / kLaneRows;
        logits.differentiate(step.lists_slot(slot), statistics[row], scores.at(row, slot),
                             dp.at(row, slot));
      }
      Packed probs, ds;
      probs.round_from(scores), ds.round_from(dp);
      add_weighted_rows(dq_, ds, team_.keys(stage), attention_.head_size - team_.first_column());
      if (!problem_.pairs.blocks && tile_.heads > 0)
        add_to_keys(step, transposed(probs), transposed(ds));
    });
    store_dq<Element>(problem_, tile_, dq_, 0, team_.first_column());
  }

 private:
  using Packed = PackedFragment<Element, kStepKeys>;
  using Terms = Fragment<16>;

  FMHA_DEVICE Slice<Element> rows_of(const void* array, int size) const {
    return load_slice<Element>(array, size, tile_.first_row(attention_), tile_.heads,
                               team_.first_column());
  }

  // The keys are the rows of `probs` and `ds`.
  FMHA_DEVICE void add_to_keys(const Step& step, const Packed& probs, const Packed& ds) const {
    const float scale = attention_.scales.at(tile_.element);
    const int keys[] = {__shfl_sync(kAllLanes, step.key, row_in_warp(0)),
                        __shfl_sync(kAllLanes, step.key, row_in_warp(1))};
    add_terms(keys, DkvRows::kDk, attention_.head_size, [&](Terms& terms, int column) {
      add_weighted_rows(terms, ds, query_, column);
      terms.scale_rows({scale, scale});
      if (attention_.is_mla) add_weighted_rows(terms, probs, dout_, column);
    });
    if (attention_.is_mla) return;
    add_terms(keys, DkvRows::kDv, attention_.value_size,
              [&](Terms& terms, int column) { add_weighted_rows(terms, probs, dout_, column); });
  }

  template <class Compute>
  FMHA_DEVICE void add_terms(const int (&keys)[kLaneRows], DkvRows::Part part, int size,
                             Compute compute) const {
    DkvRows rows(problem_, tile_.element, tile_.key_head, keys, part);
#pragma unroll
    for (int column = 0; column < kSliceColumns; column += 16) {
      if (team_.first_column() + column >= size) break;
      Terms terms = {};
      compute(terms, column);
      rows.add(team_.first_column() + column, terms.values);
    }
    rows.finish();
  }

  const SparseBackwardProblem& problem_;
  const ForwardProblem& attention_;
  const SparseTile tile_;
  const Team& team_;
  ListWalk<Element> walk_;
  const Slice<Element> query_, dout_;
  Fragment<kSliceColumns> dq_ = {};
};

template <class Element>
__global__ void __launch_bounds__(kMaxCtaWarps* kWarpSize, 1)
    sparse_backward(const __grid_constant__ BackwardParams params) {
  const Team team(params.problem.forward.attention);
  __builtin_assume(!params.problem.forward.attention.is_paged());
  const SparseTile tile = team.share_of(params.scheduler.tile_at(blockIdx.x));
  BackwardTile<Element>(params.problem, tile, team).run();
}

}  // namespace

KernelImage backward_image(DataType type) {
  return image_of(type == DataType::kFloat16 ? sparse_backward<Float16> : sparse_backward<Bfloat16>,
                  0);
}

}  // namespace fmha::sparse
