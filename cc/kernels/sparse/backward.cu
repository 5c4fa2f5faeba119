// The backward pass of top-k attention, for every GPU. It goes through each query's list as the
// forward pass does, keeps dQ in registers, and adds to dK and dV unless dkv.cu does.
#include "arch/vectors.cuh"
#include "kernels/sparse/key_sums.cuh"
#include "kernels/sparse/logits.cuh"
#include "kernels/sparse/team.cuh"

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
        query_(rows_of(attention_.query, attention_.head_size)),
        dout_(rows_of(problem.dout, attention_.value_size)) {}

  FMHA_DEVICE void run() {
    const auto stored = [&](const BatchSharing& sharing) {
      return StoredRows::of(attention_, sharing, tile_.element, tile_.key_head);
    };
    const SliceReader<2> key_reader(attention_.key, attention_.head_size,
                                    stored(attention_.key_batch), team_.slice());
    const auto value_reader =
        SliceReader<2>::of_values(attention_, stored(attention_.value_batch), team_.slice());
    const Logits logits = Logits::of(problem_.forward, tile_.element, tile_.key_head);
    const RowStatistics statistics[] = {statistics_of(problem_, tile_, row_in_warp(0)),
                                        statistics_of(problem_, tile_, row_in_warp(1))};

    __builtin_assume(!attention_.is_paged());
    const KeyList list(problem_.forward, tile_);
    ListWalk walk(list, {0, problem_.forward.lists.positions()});
    Step step = walk.next();
    Slice keys, values;
    value_reader.load(step.rows, values), key_reader.load(step.rows, keys);
#pragma unroll 1
    while (step.exists()) {
      const Step next = walk.next();
      Fragment<kStepKeys> dp = product_of_rows<Element>(dout_, values);
      value_reader.load(next.rows, values);
      Fragment<kStepKeys> scores = product_of_rows<Element>(query_, keys);
      team_.sum(dp), team_.sum(scores);
      logits.reduce(scores);
#pragma unroll
      for (int index = 0; index < kStepKeys / 2; ++index) {
        const int row = index % kLaneRows, slot = index / kLaneRows;
        logits.differentiate(step.lists_slot(slot), statistics[row], scores.at(row, slot),
                             dp.at(row, slot));
      }
      Packed probs, ds;
      probs.round_from(scores), ds.round_from(dp);
      add_weighted_rows(dq_, ds, keys, attention_.head_size - team_.first_column());
      if (!problem_.pairs.blocks) add_to_keys(step, transposed(probs), transposed(ds));
      key_reader.load(next.rows, keys);
      step = next;
    }
    store_dq();
  }

 private:
  using Packed = PackedFragment<Element, kStepKeys>;

  FMHA_DEVICE Slice rows_of(const void* array, int size) const {
    return SliceReader<2>(array, size, {tile_.first_row(attention_), 1}, team_.slice())
        .load_first(tile_.heads);
  }

  // The keys are the rows of `probs` and `ds`.
  FMHA_DEVICE void add_to_keys(const Step& step, const Packed& probs, const Packed& ds) const {
    const float scale = attention_.scales.at(tile_.element);
    add_terms(step, KeyRows::kDk, attention_.head_size, [&](float* terms, int word) {
      add_weighted_word(terms, ds, query_, word);
#pragma unroll
      for (int index = 0; index < 4; ++index) terms[index] *= scale;
      if (attention_.is_mla) add_weighted_word(terms, probs, dout_, word);
    });
    if (attention_.is_mla) return;
    add_terms(step, KeyRows::kDv, attention_.value_size,
              [&](float* terms, int word) { add_weighted_word(terms, probs, dout_, word); });
  }

  template <class Compute>
  FMHA_DEVICE void add_terms(const Step& step, KeyRows::Part part, int size,
                             Compute compute) const {
    KeyRows rows(problem_, tile_.element, tile_.key_head, step.rows, part);
#pragma unroll
    for (int word = 0; word < 4 * kChunks; word += 2) {
      if (team_.first_column() + word / 4 * 32 >= size) break;
      float terms[8] = {};
      compute(terms, word), compute(terms + 4, word + 1);
      rows.add(team_.first_column() + 8 * word, terms);
    }
    rows.finish();
  }

  FMHA_DEVICE void store_dq() {
    const float factor = dq_factor(attention_);
    dq_.scale_rows({factor, factor});
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int64_t first =
          (tile_.first_row(attention_) + row_in_warp(row)) * attention_.head_size +
          team_.first_column();
      const int columns =
          row_in_warp(row) < tile_.heads ? attention_.head_size - team_.first_column() : 0;
      for_each_chunk<2>(dq_, row, columns, [&](const float (&values)[8], int column) {
        if (problem_.dq_type == DataType::kFloat32) {
          store_rounded(static_cast<float*>(problem_.dq) + first + column, values);
        } else {
          store_rounded(static_cast<Element*>(problem_.dq) + first + column, values);
        }
      });
    }
  }

  const SparseBackwardProblem& problem_;
  const ForwardProblem& attention_;
  const SparseTile tile_;
  Team team_;
  const Slice query_, dout_;
  Fragment<kSliceColumns> dq_ = {};
};

template <class Element>
__global__ void __launch_bounds__(kMaxCtaWarps* kWarpSize, 1)
    sparse_backward(const __grid_constant__ BackwardParams params) {
  const Team team(params.problem.forward.attention);
  if (team.tile_index() >= params.scheduler.count()) return;
  BackwardTile<Element>(params.problem, params.scheduler.tile_at(team.tile_index()), team).run();
}

}  // namespace

KernelImage backward_image(DataType type) {
  return image_of(type == DataType::kFloat16 ? sparse_backward<Float16> : sparse_backward<Bfloat16>,
                  0);
}

}  // namespace fmha::sparse
