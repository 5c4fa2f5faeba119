// The softmax of a warp's 16 rows over all their keys, with masks, the bias and dropout.
#pragma once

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
      : problem_(problem), layout_(layout) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = place_of(row);
      own_rows_[row] = token < problem.queries ? token * problem.query_heads + head : -1;
    }
  }

  // The token, and the head within the group.
  FMHA_DEVICE Divmod place_of(int row) const {
    const uint32_t thread = opaque(threadIdx.x);
    return layout_.group_heads.divmod(thread / kWarpSize * kWarpRows + thread % kWarpSize / 4 +
                                      8 * row);
  }

  // In `lse`. It is -1 for a row that does not exist.
  FMHA_DEVICE int index_of(const ShortTile& tile, int row) const {
    const int first =
        tile.batch * problem_.queries * problem_.query_heads + tile.key_head * problem_.group_heads;
    return is_below(own_rows_[row], layout_.packing.query_rows - first) ? first + own_rows_[row]
                                                                        : -1;
  }

  // Counted through the batch, as `index` counts key heads.
  FMHA_DEVICE int head_of(int index, int row) const {
    return index * problem_.group_heads + place_of(row).remainder;
  }

  // A CTA's tiles are of one head, so mostly they have the same mask and bias.
  FMHA_DEVICE void look_up(const ShortTile& tile) {
    const ScoreOptions& options = problem_.options;
    const int matrix = options.bias.shape.key_heads.at(tile.index);
    if (matrix == bias_matrix_ && !options.has_row_masks && !layout_.varies) return;
    bias_matrix_ = matrix;
    terms_ = {};
    if (options.bias.values) load_bias(tile.index);
    const auto visible = [&](int row, int word) { return visible_keys(tile, row, 32 * word); };
    Bits::of_rows(Bits::make_row_shares(visible)).fill_others(terms_, -INFINITY);
  }

  // Turns scores into P, which `row_sum` has yet to divide.
  FMHA_DEVICE void run(Square& scores, float scale) {
    row_max[0] = row_max[1] = -INFINITY, row_sum[0] = row_sum[1] = 0.f;
    for_each_value(layout_.key_groups, [&](int index, int row) {
      float& score = scores.values[index];
      score = fmaf(score, scale, terms_.values[index]);
      row_max[row] = max_or_nan(row_max[row], score);
    });
    float shifts[kLaneRows];
    bool is_ordinary = true;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      is_ordinary &= !isnan(row_max[row]);
      row_max[row] = quad_max(row_max[row]);
      shifts[row] = shift_of(row);
      is_ordinary &= fabsf(shifts[row]) <= kMaxShift;
    }
    if (__builtin_expect(any_lane(!is_ordinary), false)) find_shifts_with_care(scores, shifts);
    for_each_value(layout_.key_groups, [&](int index, int row) {
      float& score = scores.values[index];
      score = fast_exp2(fmaf(score, kLog2OfE, -shifts[row]));
      row_sum[row] += score;
    });
    row_sum[0] = quad_sum(row_sum[0]), row_sum[1] = quad_sum(row_sum[1]);
  }

  // Replaces what stands at hidden pairs.
  FMHA_DEVICE void fill_hidden(Square& square, float filler) const {
#pragma unroll
    for (int index = 0; index < kLaneRows * Square::kSlots; ++index) {
      if (terms_.values[index] == -INFINITY) square.values[index] = filler;
    }
  }

  FMHA_DEVICE float inverse_sum(int row) const {
    return row_sum[row] == 0.f ? 0.f : __fdividef(1.f, row_sum[row]);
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
  static FMHA_DEVICE float max_or_nan(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }

  // Beyond this, the rounding of a shift would show in P.
  static constexpr float kMaxShift = 256.f;

  FMHA_DEVICE float shift_of(int row) const {
    return row_max[row] == -INFINITY ? 0.f : row_max[row] * kLog2OfE;
  }

  // For logits that are huge, or NaN where they may be hidden. Other rows keep their bits.
  FMHA_DEVICE void find_shifts_with_care(Square& logits, float (&shifts)[kLaneRows]) {
    fill_hidden(logits, -INFINITY);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float largest = -INFINITY;
#pragma unroll
      for (int slot = 0; slot < Square::kSlots; ++slot)
        largest = fmaxf(largest, logits.at(row, slot));
      row_max[row] = quad_max(largest);
      const bool is_huge = fabsf(shift_of(row)) > kMaxShift;
      shifts[row] = is_huge ? 0.f : shift_of(row);
#pragma unroll
      for (int slot = 0; slot < Square::kSlots; ++slot)
        logits.at(row, slot) -= is_huge ? row_max[row] : 0.f;
    }
  }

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
  FMHA_DEVICE uint32_t visible_keys(const ShortTile& tile, int row, int first_key) const {
    const ScoreOptions& options = problem_.options;
    const auto [token, head] = place_of(row);
    const auto [element, own_token] = layout_.packing.element_of_token.divmod(token);
    const Range keys = layout_.visibility_of(problem_, tile.batch).keys_of_live(own_token);
    uint32_t bits = range_bits(keys.from(first_key - element * layout_.packing.keys));
    if (options.has_row_masks && bits) {
      const RowInfo& info = options.rows[int64_t{tile.batch} * problem_.queries + token];
      bits &= range_bits(info.keys[kOwnKeys].from(first_key)) |
              range_bits(info.keys[kGlobalKeys].from(first_key));
      if (options.mask.words)
        bits &=
            options.mask.bits(options.mask.masks_of(tile.index, head, 1).first, token, first_key);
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
  int own_rows_[kLaneRows];  // In `lse`, from a tile's first.
};

}  // namespace fmha::short_attention
