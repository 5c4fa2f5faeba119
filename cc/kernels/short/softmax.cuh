// The softmax of a warp's 16 rows over all their keys, with masks, the bias and dropout.
#pragma once

#include <cfloat>

#include "kernels/common/tile/pair_bits.cuh"
#include "kernels/short/gemms.cuh"

namespace fmha::short_attention {

// All lanes call all of this.
template <class Operand>
class Softmax {
 public:
  using Bits = PairBits<kSide>;

  float row_max[kLaneRows], row_sum[kLaneRows];  // The sum is zero for a row that sees no key.

  FMHA_DEVICE Softmax(const ForwardProblem& problem, const ShortLayout& layout)
      : problem_(problem), layout_(layout) {}

  // The token, and the head within the group.
  FMHA_DEVICE Divmod place_of(int row) const {
    const uint32_t thread = opaque(threadIdx.x);
    return layout_.group_heads.divmod(thread / kWarpSize * kWarpRows + thread % kWarpSize / 4 +
                                      8 * row);
  }

  // In `lse`. It is -1 for a row that does not exist.
  FMHA_DEVICE int64_t index_of(const ShortTile& tile, int row) const {
    const auto [token, head] = place_of(row);
    const int64_t index =
        problem_.row_index(tile.batch, token, tile.key_head * problem_.group_heads + head);
    return token < problem_.queries ? index : -1;
  }

  // Counted through the batch, as `index` counts key heads.
  FMHA_DEVICE int head_of(int index, int row) const {
    return index * problem_.group_heads + place_of(row).remainder;
  }

  // A CTA's tiles are of one head, so mostly they have the same mask and bias.
  FMHA_DEVICE void look_up(const ShortTile& tile, int index) {
    const ScoreOptions& options = problem_.options;
    const int matrix = options.bias.shape.key_heads.at(index);
    const bool masks_differ = options.has_row_masks || problem_.query_lengths.values ||
                              problem_.key_lengths.values || problem_.first_query_positions.values;
    if (matrix == bias_matrix_ && !masks_differ) return;
    bias_matrix_ = matrix;
    terms_ = {};
    if (options.bias.values) load_bias(index);
    const auto visible = [&](int row, int word) {
      return visible_keys(tile, index, row, 32 * word);
    };
    Bits::of_rows(Bits::make_row_shares(visible)).fill_others(terms_, -INFINITY);
  }

  FMHA_DEVICE bool is_visible(int index) const { return terms_.values[index] != -INFINITY; }

  // Turns scores into P, which `row_sum` has yet to divide.
  FMHA_DEVICE void run(Square& scores, float scale) {
    row_max[0] = row_max[1] = -FLT_MAX, row_sum[0] = row_sum[1] = 0.f;
    for_each_value(layout_.key_groups, [&](int index, int row) {
      float& score = scores.values[index];
      score = is_visible(index) ? fmaf(score, scale, terms_.values[index]) : -INFINITY;
      row_max[row] = fmaxf(row_max[row], score);
    });
    row_max[0] = quad_max(row_max[0]), row_max[1] = quad_max(row_max[1]);
    for_each_value(layout_.key_groups, [&](int index, int row) {
      float& score = scores.values[index];
      score = fast_exp2((score - row_max[row]) * kLog2OfE);
      row_sum[row] += score;
    });
    row_sum[0] = quad_sum(row_sum[0]), row_sum[1] = quad_sum(row_sum[1]);
  }

  FMHA_DEVICE float inverse_sum(int row) const {
    return row_sum[row] == 0.f ? 0.f : __frcp_rn(row_sum[row]);
  }

  // The pairs that dropout keeps.
  FMHA_DEVICE Bits draw(int index) const {
    const Dropout& dropout = problem_.options.dropout;
    return Bits::of_rows(Bits::make_row_shares([&](int row, uint32_t word) {
      const Dropout::Row own = {place_of(row).quotient, dropout.seeds[head_of(index, row)]};
      return dropout.kept({2 * word, own}, {2 * word + 1, own});
    }));
  }

 private:
  FMHA_DEVICE void load_bias(int index) {
    const BiasArray& bias = problem_.options.bias;
    const int64_t first = bias.shape.first_of(index) + 2 * quad_lane();
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = place_of(row);
      const int64_t own = first + bias.shape.row_offset(head, token);
#pragma unroll
      for (int pair = 0; pair < kSide / 8; ++pair) {
        const int64_t entry = own + bias.chunk_at(0, pair) * BiasArray::kChunkColumns;
        float2 both;
        if (std::is_same_v<Operand, Tf32> || bias.is_float32) {
          both = __ldg(static_cast<const float2*>(bias.values) + entry / 2);
        } else {
          const uint32_t word = __ldg(static_cast<const uint32_t*>(bias.values) + entry / 2);
          both = {unpack<Operand>(word, false), unpack<Operand>(word, true)};
        }
        terms_.at(row, 2 * pair) = both.x, terms_.at(row, 2 * pair + 1) = both.y;
      }
    }
  }

  // A bit for each of 32 keys.
  FMHA_DEVICE uint32_t visible_keys(const ShortTile& tile, int index, int row,
                                    int first_key) const {
    const ScoreOptions& options = problem_.options;
    const auto [token, head] = place_of(row);
    uint32_t bits = range_bits(tile.visibility.keys_of_live(token).from(first_key));
    if (options.has_row_masks && bits) {
      const RowInfo& info = options.rows[int64_t{tile.batch} * problem_.queries + token];
      bits &= range_bits(info.keys[kOwnKeys].from(first_key)) |
              range_bits(info.keys[kGlobalKeys].from(first_key));
      if (options.mask.words)
        bits &= options.mask.bits(options.mask.masks_of(index, head, 1).first, token, first_key);
      bits = options.in_own_segment(bits, first_key, info,
                                    options.key_segments + int64_t{tile.batch} * problem_.keys);
    }
    __syncwarp();
    return bits;
  }

  const ForwardProblem& problem_;
  const ShortLayout& layout_;
  Square terms_ = {};  // What is added to the scores: the bias, or -inf for a hidden pair.
  int bias_matrix_ = -1;
};

}  // namespace fmha::short_attention
