// What the options of a masked or general kernel do to a warp's share of one step.
//
// Facts about queries, which are columns here, are looked up once in the warp: a lane takes the
// columns `lane` and `lane + 32` of each band.
#pragma once

#include "arch/atomics.cuh"
#include "core/scheduler/masked_backward_tile.h"
#include "kernels/common/score_mod/bias_fragment.cuh"
#include "kernels/common/tile/pair_bits.cuh"

namespace fmha {

// What may last from one head's step to the next's: with a table, the `shares` of
// `PairBits::of_columns`, and without one, a bit for each of the lane's slots.
template <int kQBlocks>
struct VisibleKeys {
  uint32_t shares[kQBlocks];
};

template <class Config, class Step>
class StepOptions {
 public:
  using Tile = typename Config::Tile;
  using StepScores = Fragment<Config::kBlockM>;
  using PackedScores = PackedFragment<typename Config::Element, Config::kBlockM>;

  FMHA_DEVICE StepOptions(const BackwardProblem& problem, Step& step, const Tile& tile,
                          BackwardStep place, VisibleKeys<Config::kQBlocks>& visible)
      : problem_(problem),
        options_(problem.forward.options),
        step_(step),
        tile_(tile),
        place_(place),
        visible_(visible) {
    if constexpr (!Config::kRemembersVisibleKeys) visible = {};
  }

  // Masks.

  FMHA_DEVICE void find_visible(const BackwardTileScheduler& scheduler) {
    const bool differs_by_head = options_.mask.words && options_.mask.word_shape.group_heads > 1;
    const bool is_same_block = place_.head > 0 && !scheduler.head_by_head;
    if (Config::kRemembersVisibleKeys && is_same_block && !differs_by_head) return;
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block) {
      const int low = own_token(2 * q_block), high = own_token(2 * q_block + 1);
      // Without branches between them, the loads wait for memory together.
      uint32_t bits = keys_in_range(low) | keys_in_range(high) << 16;
      if (any_lane(options_.mask.words || info_of(low).is_scattered | info_of(high).is_scattered)) {
        bits = without_hidden(bits & 0xffff, low) | without_hidden(bits >> 16, high) << 16;
      }
      visible_.shares[q_block] = bits;
    }
    __syncwarp();
  }

  FMHA_DEVICE void mask(StepScores& scores) const {
    Bits::of_columns(visible_.shares).fill_others(scores, -INFINITY);
  }

  // Dropout.

  FMHA_DEVICE bool has_dropout() const { return has(Scores::kDropout); }
  FMHA_DEVICE float dropout_factor() const { return options_.dropout.factor; }

  FMHA_DEVICE void draw_dropout() {
    uint32_t shares[Config::kQBlocks];
#pragma unroll
    for (int q_block = 0; q_block < Config::kQBlocks; ++q_block)
      shares[q_block] = kept_keys(q_block);
    kept_ = Bits::of_columns(shares);
  }

  FMHA_DEVICE void drop(PackedScores& probs) const { kept_.clear_others(probs); }
  FMHA_DEVICE void drop(StepScores& gradients) const { kept_.fill_others(gradients, 0.f); }

  // Soft cap, bias and ALiBi.

  FMHA_DEVICE void load_bias() {
    if (has(Scores::kBias)) bias_.load(options_.bias, {bias_row(0), bias_row(1)}, first_token());
  }

  FMHA_DEVICE void change(StepScores& scores) {
    if (has(Scores::kSoftCap)) cap(scores);
    float factor = options_.factor_after_cap(tile_.scale, Config::kScores);
    if (has(Scores::kBias)) {
      bias_.add_to(scores, factor, options_.bias, {bias_row(0), bias_row(1)}, first_token());
      factor = 1.f;
    }
    if (!has(Scores::kSlopes)) return;
    const float slope = step_.stats()->slope;
    for_each_distance([&](int row, int slot, float distance) {
      scores.at(row, slot) = fmaf(-slope, distance, scores.at(row, slot) * factor);
    });
  }

  FMHA_DEVICE float factor_left() const {
    return options_.factor_left(tile_.scale, Config::kScores);
  }

  // Adds the logits' gradient to the bias's, and takes it through the cap.
  FMHA_DEVICE void through_changes(StepScores& gradients) {
    if (has(Scores::kBias) && problem_.dbias.values) add_dbias(gradients);
    if (has(Scores::kSoftCap)) through_cap(gradients);
  }

  template <class Visit>
  FMHA_DEVICE void for_each_distance(Visit visit) const {
    const float keys[kLaneRows] = {float(row_in_warp(0)), float(row_in_warp(1))};
#pragma unroll
    for (int half = 0; half < kQueries / 32; ++half) {
      const float own = info_of(own_token(half)).position - first_key();
#pragma unroll
      for (int slot = 0; slot < 8; ++slot) {
        const float position = __shfl_sync(kAllLanes, own, column_of_slot(slot, quad_lane()));
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          visit(row, 8 * half + slot, fabsf(position - keys[row]));
        }
      }
    }
  }

 private:
  static constexpr int kQueries = Config::kBlockM;
  using Bits = PairBits<kQueries>;
  static_assert(Dropout::kGroupKeys == kWarpRows);

  FMHA_DEVICE bool has(Scores option) const { return options_.has(option, Config::kScores); }
  FMHA_DEVICE int first_token() const { return place_.block * kQueries; }
  FMHA_DEVICE int own_token(int half) const {
    return first_token() + 32 * half + opaque(lane_index());
  }
  FMHA_DEVICE int first_key() const { return tile_.first_key + step_.first_key_of_warp(); }
  FMHA_DEVICE int head_in_group() const { return tile_.first_in_group + place_.head; }

  // A row that does not exist borrows another's.
  FMHA_DEVICE const RowInfo& info_of(int token) const {
    return tile_.rows[min(token, problem_.forward.queries - 1)];
  }

  FMHA_DEVICE uint32_t keys_in_range(int token) const {
    const RowInfo& info = info_of(token);
    const int first = first_key();
    const uint32_t bits = range_bits(info.keys[kOwnKeys].from(first)) |
                          range_bits(info.keys[kGlobalKeys].from(first));
    return bits & range_bits(tile_.live_keys.from(first)) &
           (tile_.visibility.is_live(token) ? 0xffff : 0);
  }

  FMHA_DEVICE uint32_t without_hidden(uint32_t bits, int token) const {
    const uint32_t* words = options_.mask.words + tile_.first_word +
                            options_.mask.word_shape.row_offset(head_in_group(), token);
    return options_.without_hidden(bits, first_key(), info_of(token), tile_.key_segments, words);
  }

  FMHA_DEVICE uint32_t kept_keys(int q_block) const {
    const HeadSeed seed = step_.stats()->seed;
    if (problem_.forward.is_dense()) {  // Then there is no need to wait for the table.
      const uint32_t group = static_cast<uint32_t>(first_key()) / Dropout::kGroupKeys;
      return options_.dropout.kept({group, {own_token(2 * q_block), seed}},
                                   {group, {own_token(2 * q_block + 1), seed}});
    }
    const RowInfo &low = info_of(own_token(2 * q_block)),
                  &high = info_of(own_token(2 * q_block + 1));
    const int low_key = first_key() - low.first_key, high_key = first_key() - high.first_key;
    // Keys count from their sequence's first, so the warp's lie in two groups.
    uint32_t first = 0, second = 0;
#pragma unroll 1
    for (uint32_t next = 2; next-- > 0;) {
      second = first;
      first = options_.dropout.kept(
          {(low_key >> 4) + next, {low.index, seed.in_stream(low.stream)}},
          {(high_key >> 4) + next, {high.index, seed.in_stream(high.stream)}});
    }
    return __byte_perm(__byte_perm(first, second, 0x5410) >> (low_key & 15),
                       __byte_perm(first, second, 0x7632) >> (high_key & 15), 0x5410);
  }

  FMHA_DEVICE int64_t bias_row(int row) const {
    return tile_.first_bias +
           options_.bias.shape.row_offset(head_in_group(), first_key() + row_in_warp(row));
  }

  // The warp's own rows of the buffer that its score gradients will go to.
  FMHA_DEVICE uint4& spare_memory(int group) const {
    auto& atom = step_.ds_buffer().chunks[group / 4];
    return atom[step_.first_key_of_warp() + group % 4 * 4 + lane_index() / 8][lane_index() % 8];
  }

  // The cap's derivative in 16 bits: four of exponent and twelve of significand. float16's ten
  // would add as much error as rounding dS does. Adding `kLeast` keeps it within those exponents.
  // NaN is lost, but that pair's weight is NaN too.
  static constexpr float kLeast = 0x1p-14f;

  static FMHA_DEVICE uint32_t pack_derivatives(float low_tanh, float high_tanh) {
    const auto bits = [](float tanh) {  // Shifts the five constant bits out, and rounds.
      return __float_as_uint(fmaf(-tanh, tanh, 1.f + kLeast)) * 32 + 0x8000;
    };
    return __byte_perm(bits(low_tanh), bits(high_tanh), 0x7632);
  }

  static FMHA_DEVICE float unpack_derivative(uint32_t word, int half) {
    constexpr uint32_t kStoredBits = 0xffff << 11, kHighExponent = 0x70 << 23;
    return __uint_as_float(((half ? word >> 5 : word << 11) & kStoredBits) | kHighExponent) -
           kLeast;
  }

  // No registers are left for the derivatives, which wait in shared memory.
  FMHA_DEVICE void cap(StepScores& scores) {
    const float inner = __fdividef(tile_.scale, options_.soft_cap);
    step_.wait_for_ds_buffer();
#pragma unroll
    for (int group = 0; group < kQueries / 16; ++group) {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        float* const pair = scores.values + 8 * group + 2 * word;
        pair[0] = fast_tanh(pair[0] * inner), pair[1] = fast_tanh(pair[1] * inner);
        words[word] = pack_derivatives(pair[0], pair[1]);
      }
      spare_memory(group) = {words[0], words[1], words[2], words[3]};
    }
  }

  FMHA_DEVICE void through_cap(StepScores& gradients) {
#pragma unroll
    for (int group = 0; group < kQueries / 16; ++group) {
      const uint4 four = spare_memory(group);
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        gradients.values[8 * group + index] *= unpack_derivative(words[index / 2], index % 2);
      }
    }
    __syncwarp();
  }

  // One lane makes all of a tile's additions to a sum, so they come in a fixed order.
  FMHA_DEVICE void add_dbias(StepScores& gradients) const {
    const PairShape& shape = problem_.dbias.shape;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int key = first_key() + row_in_warp(row);
      float* const sums =
          problem_.dbias.values + tile_.first_dbias + shape.row_offset(head_in_group(), key);
      if (shape.columns == 1) {
        float sum = 0.f;
#pragma unroll
        for (int slot = 0; slot < StepScores::kSlots; ++slot) sum += gradients.at(row, slot);
        red_add_if(key < shape.rows && quad_lane() == 0, sums, quad_sum(sum));
        continue;
      }
      if (key < shape.rows) {
        float* const first = sums + first_token() + 4 * quad_lane();
#pragma unroll
        for (int slot = 0; slot < StepScores::kSlots; slot += 4) {
          if (4 * slot >= shape.columns - first_token()) break;
          red_add4(first + 4 * slot, {gradients.at(row, slot), gradients.at(row, slot + 1),
                                      gradients.at(row, slot + 2), gradients.at(row, slot + 3)});
        }
      }
      __syncwarp();
    }
  }

  const BackwardProblem& problem_;
  const ScoreOptions& options_;
  Step& step_;
  const Tile& tile_;
  const BackwardStep place_;
  VisibleKeys<Config::kQBlocks>& visible_;
  Bits kept_ = {};
  BiasFragment<typename Config::Element, kQueries> bias_;
};

}  // namespace fmha
