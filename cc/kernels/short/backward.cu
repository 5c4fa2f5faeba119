// The backward kernel for many short sequences. A tile has all of a row's keys, so it repeats the
// softmax, needs none of the forward pass's results, and finishes all three gradients.
//
// Each warp first takes 16 queries, for P and dS and later dQ, and then 16 keys, for dV and dK.
#include "arch/atomics.cuh"
#include "kernels/short/loads.cuh"
#include "kernels/short/softmax.cuh"

namespace fmha::short_attention {
namespace {

template <class Operand>
class Backward {
 public:
  FMHA_DEVICE Backward(const Params<BackwardProblem>& params, char* shared)
      : problem_(params.problem),
        forward_(params.problem.forward),
        layout_(params.layout),
        shared_(shared),
        warp_(warp_index()),
        softmax_(forward_, layout_) {}

  FMHA_DEVICE void run() {
    for_each_tile(forward_, layout_, shared_, [&](const ShortTile& tile, const Stage& stage) {
      const bool has_rows = warp_ < layout_.row_groups;
      Packed ds = {};
      const bool is_finite = !has_rows || compute_ds(tile, stage, ds);
      if (__builtin_expect(__syncthreads_or(!is_finite), false)) clear_non_finite(stage);
      if (has_rows) {
        const Target target = {problem_.dq_type,
                               problem_.dq,
                               forward_.head_size,
                               {softmax_.index_of(tile, 0), softmax_.index_of(tile, 1)}};
        store_product(ds, stage[ShortLayout::kKey], layout_.key_groups,
                      problem_.dq_factor(tile.batch, tile.key_head), target);
      }
      if (warp_ < layout_.key_groups) compute_dk_and_dv(tile, stage);
    });
  }

 private:
  using Packed = PackedFragment<Operand, kSide>;

  // It leaves P and dS in shared memory too. Returns false if an operand is not finite.
  FMHA_DEVICE bool compute_ds(const ShortTile& tile, const Stage& stage, Packed& ds) {
    const int groups = layout_.key_groups;
    softmax_.look_up(tile);
    Square probs = product<Operand>(stage[ShortLayout::kQuery], stage[ShortLayout::kKey], groups);
    // It would spoil a whole row of these, or a whole column.
    float zero = probs.at(1, 0) * 0.f;
    for_each_value(groups, [&](int at, int row) {
      if (row == 0) zero = fmaf(probs.values[at], 0.f, zero);
    });
    softmax_.run(probs, forward_.scales.at(tile.batch));
    Square dp = product<Operand>(stage[ShortLayout::kDout], stage[ShortLayout::kValue], groups);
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
      kept = softmax_.draw(tile.index);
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
      deltas[row] -= dlse[row];
    }
    for_each_value(groups, [&](int at, int row) {
      probs.values[at] *= factors[row];
      dp.values[at] = probs.values[at] * (dp.values[at] - deltas[row]);
    });
    if (__builtin_expect(!is_finite, false))
      softmax_.fill_hidden(probs, 0.f), softmax_.fill_hidden(dp, 0.f);
    if (problem_.dbias.values) add_to_dbias(tile.index, dp);

    ds.round_from(probs);
    if (dropout.seeds) kept.clear_others(ds);
    share(ds, {shared_, layout_.probs});
    ds.round_from(dp);
    share(ds, {shared_, layout_.ds});
    return is_finite;
  }

  // It stays in registers for as long as the CTA's tiles share it.
  FMHA_DEVICE void add_to_dbias(int index, const Square& dlogits) {
    for_each_value(layout_.key_groups,
                   [&](int at, int) { dbias_.values[at] += dlogits.values[at]; });
    const PairShape& shape = problem_.dbias.shape;
    const bool has_next = index < layout_.tiles - int(gridDim.x);
    if (has_next && shape.key_heads.at(index + gridDim.x) == shape.key_heads.at(index)) return;
    const int own_lane = opaque(threadIdx.x) % 4;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = softmax_.place_of(row);
      float* const sums =
          problem_.dbias.values + shape.first_of(index) + shape.row_offset(head, token);
#pragma unroll
      for (int slot = 0; slot < Square::kSlots; ++slot) {
        const int key = column_of_slot(slot, own_lane);
        red_add_if(token < forward_.queries && key < shape.columns, sums + key,
                   dbias_.at(row, slot));
      }
    }
    dbias_ = {};
  }

  FMHA_DEVICE void share(Packed& source, const Matrix& target) const {
    for_each_group(layout_.key_groups, [&](int group) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int row = index % 2, pair = 2 * group + index / 2;
        const int own_row = warp_ * kWarpRows + row_in_warp(row);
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
    const int first_key = warp_ * kWarpRows, lane = lane_index();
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
  FMHA_DEVICE void clear_non_finite(const Stage& stage) const {
    auto* const chunks = reinterpret_cast<uint4*>(stage.first);
#pragma unroll 1
    for (int index = threadIdx.x; index < layout_.stage_bytes / 16; index += blockDim.x) {
      uint4 chunk = chunks[index];
      if constexpr (std::is_same_v<Operand, Tf32>) round_to_tf32(chunk);  // It may overflow.
      chunks[index] = {finite_part<Operand>(chunk.x), finite_part<Operand>(chunk.y),
                       finite_part<Operand>(chunk.z), finite_part<Operand>(chunk.w)};
    }
    __syncthreads();
  }

  FMHA_DEVICE void compute_dk_and_dv(const ShortTile& tile, const Stage& stage) const {
    const auto index_of = [&](int row) {
      const int key = warp_ * kWarpRows + row_in_warp(row);
      const int token = tile.batch * forward_.keys + key;
      const int index = token * forward_.key_heads + tile.key_head;
      return key < forward_.keys && index < layout_.packing.key_rows ? index : -1;
    };
    const DkvArrays& arrays = problem_.dkv;
    Target target = {arrays.type, arrays.values, forward_.value_size, {index_of(0), index_of(1)}};
    store_product(transposed({shared_, layout_.probs}), stage[ShortLayout::kDout],
                  layout_.row_groups, forward_.options.dropout.factor, target);
    target.array = arrays.keys, target.size = forward_.head_size;
    store_product(transposed({shared_, layout_.ds}), stage[ShortLayout::kQuery], layout_.row_groups,
                  forward_.scales.at(tile.batch), target);
  }

  static FMHA_DEVICE void store_product(const Packed& left, const Matrix& right, int groups,
                                        float factor, const Target& target) {
#pragma unroll 1
    for (int column = 0; column < target.size; column += 32) {
      Columns acc = multiply(left, right, groups, column);
      acc.scale_rows({factor, factor});
      target.store<Operand>(acc, column);
    }
  }

  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  const ShortLayout& layout_;
  char* const shared_;
  const int warp_;
  Softmax<Operand> softmax_;
  Square dbias_ = {};
};

template <class Operand>
__global__ void __launch_bounds__(kWarpgroupThreads,
                                  warps_per_sm(sizeof(Operand), Pass::kBackward) / kWarpgroupWarps)
    short_backward(const __grid_constant__ Params<BackwardProblem> params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Backward<Operand>(params, reinterpret_cast<char*>(shared_bytes)).run();
}

}  // namespace

KernelImage backward_image(DataType type) {
  return image_of(type == DataType::kFloat32   ? &short_backward<Tf32>
                  : type == DataType::kFloat16 ? &short_backward<Float16>
                                               : &short_backward<Bfloat16>,
                  kWarpgroupThreads);
}

}  // namespace fmha::short_attention
