// The short kernels' backward pass. A tile's keys are an attention of their own, so it repeats the
// softmax, needs none of the forward pass's results, and finishes its part of all three gradients.
//
// Each warp first takes 16 queries, for P and dS and later dQ, and then 16 keys, for dV and dK.
#include "arch/atomics.cuh"
#include "kernels/short/kernel.cuh"
#include "kernels/short/softmax.cuh"

namespace fmha::short_attention {
namespace {

template <class Operand>
class Backward {
 public:
  using Problem = BackwardProblem;
  static constexpr Pass kPass = Pass::kBackward;

  FMHA_DEVICE Backward(const Params<Problem>& params, char* shared)
      : problem_(params.problem),
        forward_(params.problem.forward),
        layout_(params.layout),
        shared_(shared),
        of_keys_(layout_.of_keys[warp_index()]),
        softmax_(forward_, layout_) {}

  template <bool kIsChunked>
  FMHA_DEVICE void run(const ShortTile& tile, const Stage<kIsChunked>& stage) {
    Packed ds;
    const bool has_non_finite = __syncthreads_or(!compute_ds(tile, stage, ds));
    const DkvArrays& dkv = problem_.dkv;
    stage.along_head([&](const Chunk& chunk) {
      if (__builtin_expect(has_non_finite, false)) clear_non_finite(chunk);
      store_product(ds, chunk[ShortLayout::kKey], layout_.key_groups, softmax_.share,
                    problem_.dq_factor(tile.batch, tile.key_head),
                    softmax_.target(tile, problem_.dq_type, problem_.dq, forward_.head_size));
      store_product(transposed({shared_, layout_.ds}), chunk[ShortLayout::kQuery],
                    layout_.row_groups, of_keys_, forward_.scales.at(tile.batch),
                    key_target(tile, dkv.keys, forward_.head_size));
    });
    const auto store_dv = [&](const Chunk& chunk) {
      if (__builtin_expect(kIsChunked && has_non_finite, false)) clear_non_finite(chunk);
      store_product(transposed({shared_, layout_.probs}), chunk[ShortLayout::kDout],
                    layout_.row_groups, of_keys_, forward_.options.dropout.factor,
                    key_target(tile, dkv.values, forward_.value_size));
    };
    stage.along_value(store_dv, ShortLayout::kDout);
  }

 private:
  using Packed = PackedFragment<Operand, kSide>;

  // It leaves P and dS in shared memory too. Returns false if an operand is not finite.
  template <class Stage>
  FMHA_DEVICE bool compute_ds(const ShortTile& tile, const Stage& stage, Packed& ds) {
    const int groups = layout_.key_groups;
    softmax_.look_up(tile);
    Square probs = {}, dp = {};
    stage.along_head([&](const Chunk& chunk) {
      add_product<Operand>(probs, chunk[ShortLayout::kQuery], softmax_.share,
                           chunk[ShortLayout::kKey], groups);
    });
    // It would spoil a whole row of these, or a whole column.
    float zero = probs.at(1, 0) * 0.f;
    for_each_value(groups, [&](int at, int row) {
      if (row == 0) zero = fmaf(probs.values[at], 0.f, zero);
    });
    softmax_.template run<kPass>(probs, forward_.scales.at(tile.batch));
    stage.along_value([&](const Chunk& chunk) {
      add_product<Operand>(dp, chunk[ShortLayout::kDout], softmax_.share,
                           chunk[ShortLayout::kValue], groups);
    });
    float dlse[kLaneRows] = {};
    if (problem_.dlse) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        if (const int own = softmax_.index_of(tile, row); own >= 0) dlse[row] = problem_.dlse[own];
        zero = fmaf(dlse[row], 0.f, zero);
      }
    }

    const Dropout& dropout = forward_.options.dropout;
    typename Softmax<Operand>::Bits kept = {};
    if (dropout.seeds) {
      kept = softmax_.draw(tile);
      kept.fill_others(dp, 0.f);
      dp.scale_rows({dropout.factor, dropout.factor});
    }
    float deltas[kLaneRows], factors[kLaneRows];
    const auto find_deltas = [&] {
      deltas[0] = deltas[1] = 0.f;
      for_each_value(groups, [&](int at, int row) {
        deltas[row] = fmaf(probs.values[at], dp.values[at], deltas[row]);
      });
    };
    find_deltas();
    zero = fmaf(deltas[0], 0.f, fmaf(deltas[1], 0.f, zero));
    const bool is_finite = !any_lane(isnan(zero));
    if (__builtin_expect(!is_finite, false)) softmax_.fill_hidden(dp, 0.f), find_deltas();
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      deltas[row] = quad_sum(deltas[row]) * softmax_.inverse_sum(row);
      // A cotangent that is not finite must reach dV through P.
      factors[row] = fmaf(deltas[row], 0.f, softmax_.inverse_sum(row));
    }
    for_each_value(groups, [&](int at, int row) {
      probs.values[at] *= factors[row];
      dp.values[at] = probs.values[at] * (dp.values[at] - deltas[row]);
    });
    // As a part of delta, it would be lost where dP and delta are large and cancel.
    if (problem_.dlse) {
      for_each_value(groups, [&](int at, int row) {
        dp.values[at] = fmaf(probs.values[at], dlse[row], dp.values[at]);
      });
    }
    if (__builtin_expect(!is_finite, false))
      softmax_.fill_hidden(probs, 0.f), softmax_.fill_hidden(dp, 0.f);
    if (problem_.dbias.values && softmax_.share.first_column == 0) add_to_dbias(tile, dp);

    ds.round_from(probs);
    if (dropout.seeds) kept.clear_others(ds);
    share(ds, {shared_, layout_.probs});
    ds.round_from(dp);
    share(ds, {shared_, layout_.ds});
    return is_finite;
  }

  // It stays in registers for as long as the CTA's tiles share it.
  FMHA_DEVICE void add_to_dbias(const ShortTile& tile, const Square& dlogits) {
    for_each_value(layout_.key_groups,
                   [&](int at, int) { dbias_.values[at] += dlogits.values[at]; });
    const PairShape& shape = problem_.dbias.shape;
    if (tile.index < layout_.tiles - int(gridDim.x)) {
      const ShortTile next(tile.index + gridDim.x, layout_);
      if (next.block == tile.block &&
          shape.key_heads.at(next.batch_head) == shape.key_heads.at(tile.batch_head))
        return;
    }
    const int own_lane = opaque(threadIdx.x) % 4;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = softmax_.place_of(tile, row);
      float* const sums =
          problem_.dbias.values + shape.first_of(tile.batch_head) + shape.row_offset(head, token);
#pragma unroll
      for (int slot = 0; slot < Square::kSlots; ++slot) {
        const int key = tile.first_key + column_of_slot(slot, own_lane);
        red_add_if(token < forward_.queries && key < shape.columns, sums + key,
                   dbias_.at(row, slot));
      }
    }
    dbias_ = {};
  }

  FMHA_DEVICE void share(Packed& source, const Matrix& target) const {
    if (softmax_.share.first_column > 0) return;
    for_each_group(layout_.key_groups, [&](int group) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int row = index % 2, pair = 2 * group + index / 2;
        const int own_row = softmax_.share.first_row + row_in_warp(row);
        const int byte = column_of_slot(2 * pair, quad_lane()) * sizeof(Operand);
        if constexpr (std::is_same_v<Operand, Tf32>) {
          target.at<float2>(own_row, byte) = {source.value_at(row, 2 * pair),
                                              source.value_at(row, 2 * pair + 1)};
        } else {
          target.at<uint32_t>(own_row, byte) = source.at(row, pair);
        }
      }
    });
  }

  // With the warp's keys as rows.
  FMHA_DEVICE Packed transposed(const Matrix& source) const {
    Packed result = {};
    const int first_key = of_keys_.first_row, lane = lane_index();
    for_each_group(layout_.row_groups, [&](int group) {
      if constexpr (std::is_same_v<Operand, Tf32>) {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          const int row = index % 2, slot = 4 * group + index / 2;
          result.rounded.at(row, slot) = source.at<float>(
              column_of_slot(slot, quad_lane()), (first_key + row_in_warp(row)) * sizeof(float));
        }
      } else {
        uint32_t words[4];
        ldmatrix<true>(words, source.address(group * kWarpRows + lane / 16 * 8 + lane % 8,
                                             2 * (first_key + (lane & 8))));
#pragma unroll
        for (int word = 0; word < 4; ++word) result.words[4 * group + word] = words[word];
      }
    });
    return result;
  }

  // P and dS have taken NaN to the visible pairs. Their zeros must not take it to the others.
  FMHA_DEVICE void clear_non_finite(const Chunk& chunk) const {
    auto* const vectors = reinterpret_cast<uint4*>(chunk.stage);
#pragma unroll 1
    for (int index = threadIdx.x; index < layout_.stage_bytes / 16; index += blockDim.x) {
      uint4 own = vectors[index];
      if constexpr (std::is_same_v<Operand, Tf32>) round_to_tf32(own);  // It may overflow.
      vectors[index] = {finite_part<Operand>(own.x), finite_part<Operand>(own.y),
                        finite_part<Operand>(own.z), finite_part<Operand>(own.w)};
    }
    __syncthreads();
  }

  // For a result with a row for each key.
  FMHA_DEVICE Target key_target(const ShortTile& tile, void* array, int size) const {
    const auto index_of = [&](int row) {
      const int key = tile.first_key + of_keys_.first_row + row_in_warp(row);
      const int index = (tile.batch * forward_.keys + key) * forward_.key_heads + tile.key_head;
      const int rows = layout_.packing.key_rows;
      return key < forward_.keys && index < rows ? tile.row_block * rows + index : -1;
    };
    return {problem_.dkv.type, array, size, {index_of(0), index_of(1)}};
  }

  static FMHA_DEVICE void store_product(const Packed& left, const Matrix& right, int groups,
                                        const Share& share, float factor, const Target& target) {
    target.store<Operand>(right, share, [&](int column, int) {
      Columns acc = multiply(left, right, groups, column);
      acc.scale_rows({factor, factor});
      return acc;
    });
  }

  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  const ShortLayout& layout_;
  char* const shared_;
  const Share& of_keys_;
  Softmax<Operand> softmax_;
  Square dbias_ = {};
};

}  // namespace

KernelImage backward_image(DataType type, bool is_chunked) {
  return image_for<Backward>(type, is_chunked);
}

}  // namespace fmha::short_attention
