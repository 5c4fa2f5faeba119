// The softmax of a warp's 16 rows over a tile's keys, with masks, the bias and dropout.
#pragma once

#include "kernels/common/row_masks.cuh"
#include "kernels/common/tile/pair_bits.cuh"
#include "kernels/short/gemms.cuh"

namespace fmha::short_attention {

// All lanes call all of this.
template <class Operand>
class Softmax {
 public:
  using Bits = PairBits<kSide>;

  float row_max[kLaneRows], row_sum[kLaneRows];  // The sum is zero for a row that sees no key.
  const Share& share;

  FMHA_DEVICE Softmax(const ForwardProblem& problem, const ShortLayout& layout)
      : share(layout.of_rows[warp_index()]), problem_(problem), layout_(layout) {}

  // The token, and the head within the group.
  FMHA_DEVICE Divmod place_of(const ShortTile& tile, int row) const {
    return layout_.group_heads.divmod(tile.first_row + share.first_row +
                                      opaque(threadIdx.x) % kWarpSize / 4 + 8 * row);
  }

  // In `lse`. It is -1 for a row that does not exist.
  FMHA_DEVICE int index_of(const ShortTile& tile, int row) const {
    const int rows = layout_.packing.query_rows;
    const int first =
        tile.batch * problem_.queries * problem_.query_heads + tile.key_head * problem_.group_heads;
    return is_below(own_rows_[row], rows - first) ? tile.key_block * rows + first + own_rows_[row]
                                                  : -1;
  }

  // For a result with a row for each query.
  FMHA_DEVICE Target target(const ShortTile& tile, DataType type, void* array, int size) const {
    return {type, array, size, {index_of(tile, 0), index_of(tile, 1)}};
  }

  // The index for the lane that is to write a row's `lse`, and -1 for the others.
  FMHA_DEVICE int lse_index(const Target& target) const {
    const bool writes = quad_lane() + share.first_column < kLaneRows;
    return !writes ? -1 : kept_row() ? target.rows[1] : target.rows[0];
  }

  // Counted through the batch.
  FMHA_DEVICE int head_of(const ShortTile& tile, int row) const {
    return tile.batch_head * problem_.group_heads + place_of(tile, row).remainder;
  }

  // A CTA's tiles are mostly of one head and block, and so have the same mask and bias.
  FMHA_DEVICE void look_up(const ShortTile& tile) {
    const ScoreOptions& options = problem_.options;
    const int matrix = options.bias.shape.key_heads.at(tile.batch_head);
    const int place = matrix * layout_.blocks.value() + tile.block;
    if (place == place_ && !options.has_row_masks && !layout_.varies) return;
    place_ = place;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = place_of(tile, row);
      own_rows_[row] = token < problem_.queries ? token * problem_.query_heads + head : -1;
    }
    terms_ = {};
    if (options.bias.values) load_bias(tile);
    const auto visible = [&](int row, int word) {
      return visible_keys(tile, row, tile.first_key + 32 * word);
    };
    Bits::of_rows(Bits::make_row_shares(visible)).fill_others(terms_, -INFINITY);
  }

  // Turns scores into P, which `row_sum` has yet to divide. For a derivative the largest is exactly
  // 1, so that terms cancel in a row that sees one key. That takes an instruction more.
  template <Pass kPass>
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
      score = fast_exp2(kPass == Pass::kForward ? fmaf(score, kLog2OfE, shifts[row] * -kLog2OfE)
                                                : (score - shifts[row]) * kLog2OfE);
      row_sum[row] += score;
    });
    row_sum[0] = quad_sum(row_sum[0]), row_sum[1] = quad_sum(row_sum[1]);
  }

  // Makes `row_sum` that of P as the GEMM gets it.
  FMHA_DEVICE void sum_rounded(PackedFragment<Operand, kSide>& probs) {
    row_sum[0] = row_sum[1] = 0.f;
    for_each_value(layout_.key_groups, [&](int index, int row) {
      row_sum[row] += probs.value_at(row, index / 4 * 2 + index % 2);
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
  FMHA_DEVICE Bits draw(const ShortTile& tile) const {
    const Dropout& dropout = problem_.options.dropout;
    return Bits::of_rows(Bits::make_row_shares([&](int row, uint32_t word) {
      const Dropout::Row own = {place_of(tile, row).quotient, dropout.seeds[head_of(tile, row)]};
      const uint32_t run = tile.first_key / 16 + 2 * word;
      return dropout.kept({run, own}, {run + 1, own});
    }));
  }

 private:
  static FMHA_DEVICE float max_or_nan(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }

  // Beyond this, the rounding of a shift would show in P.
  static constexpr float kMaxShift = 160.f;

  FMHA_DEVICE float shift_of(int row) const {
    return row_max[row] == -INFINITY ? 0.f : row_max[row];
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

  FMHA_DEVICE void load_bias(const ShortTile& tile) {
    const BiasArray& bias = problem_.options.bias;
    const int64_t first = bias.shape.first_of(tile.batch_head) + 2 * quad_lane();
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto [token, head] = place_of(tile, row);
      const int64_t own = first + bias.shape.row_offset(head, token);
#pragma unroll
      for (int pair = 0; pair < kSide / 8; ++pair) {
        const int64_t entry = own + bias.chunk_at(tile.first_key, pair) * BiasArray::kChunkColumns;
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
    const auto [token, head] = place_of(tile, row);
    const auto [element, own_token] = layout_.packing.element_of_token.divmod(token);
    const Range keys = layout_.visibility_of(problem_, tile.batch).keys_of_live(own_token);
    uint32_t bits = range_bits(keys.from(first_key - element * layout_.packing.keys));
    if (options.has_row_masks && bits) {
      bits = unmasked_keys(problem_, {tile.batch, tile.batch_head, head, token}, first_key, bits);
    }
    __syncwarp();
    return bits;
  }

  const ForwardProblem& problem_;
  const ShortLayout& layout_;
  Square terms_ = {};  // What is added to the scores: the bias, or -inf for a hidden pair.
  int place_ = -1;     // Which bias matrix and block those are of.
  int own_rows_[kLaneRows] = {};  // In `lse`, from a tile's first.
};

}  // namespace fmha::short_attention
