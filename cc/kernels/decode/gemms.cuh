// A warp's two GEMMs of the decode kernel, for 16 query rows and a block of 16 keys.
//
// The warps of a team take turns along a row, 16 columns each. An 8-bit cache is widened in
// registers to float16, which takes one instruction for two elements where bfloat16 takes four.
#pragma once

#include "arch/narrowing.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/decode/config.cuh"

namespace fmha::decode {

using Scores = Fragment<kDecodeBlockKeys>;

// For a lane's four keys, as the halves of two words.
struct KeyHalves {
  uint32_t words[2];
};

template <class Config>
class Gemms {
 public:
  using Stage = typename Config::Stage;
  static constexpr int kDepthSteps = Config::kHeadSize / 16 / Config::kTeamWarps;
  static constexpr int kOutGroups = Config::kValueSize / 16 / Config::kTeamWarps;
  using Output = Fragment<16 * kOutGroups>;

  FMHA_DEVICE Gemms(const ForwardProblem& problem, int warp_in_team)
      : problem_(problem), warp_(warp_in_team) {}

  // The column of a pair of Q's or O's. With 8 bits, a lane's two pairs lie side by side.
  FMHA_DEVICE int column_of(int group, int pair) const {
    return (group * Config::kTeamWarps + warp_) * 16 +
           (Config::kIs8Bit ? 4 * quad_lane() + 2 * pair : 2 * quad_lane() + 8 * pair);
  }

  static FMHA_DEVICE float2 pair_of(Output& out, int row, int group, int pair) {
    // Bytes give one MMA the even columns, and the other the odd ones.
    const int first = 4 * group + (Config::kIs8Bit ? pair : 2 * pair);
    return {out.at(row, first), out.at(row, first + (Config::kIs8Bit ? 2 : 1))};
  }

  // Zeros follow the `size` columns.
  FMHA_DEVICE void load_query(int row, const uint16_t* query, int size) {
    query += column_of(0, 0), size -= column_of(0, 0);
#pragma unroll
    for (int index = 0; index < 2 * kDepthSteps; ++index) {
      const int offset = column_of(index / 2, index % 2) - column_of(0, 0);
      word_of(row, index) = offset < size ? *reinterpret_cast<const uint32_t*>(query + offset) : 0;
    }
  }

  // Returns what the row's scores stand to be multiplied by.
  FMHA_DEVICE float narrow_query(int row) {
    if (!Config::kIs8Bit || problem_.query_type == DataType::kFloat16) return 1.f;
    RowNarrower narrower;
#pragma unroll
    for (int index = 0; index < 2 * kDepthSteps; ++index) narrower.add(word_of(row, index));
    const float unit = narrower.find_unit();
#pragma unroll
    for (int index = 0; index < 2 * kDepthSteps; ++index)
      word_of(row, index) = narrower(word_of(row, index));
    return unit;
  }

  // Over the warp's share of the columns.
  FMHA_DEVICE Scores compute_qk(const Stage& stage, int first_row) const {
    const int lane = lane_index();
    const LanePlace keys = Config::kIs8Bit
                               ? place(stage, first_row + lane % 16, 0)
                               : place(stage, first_row + lane / 16 * 8 + lane % 8, lane & 8);
    Scores scores[2] = {};  // Two chains halve the latency.
    Config::with_stored_type(problem_.key_type, [&](auto tag) {
      using Stored = typename decltype(tag)::Type;
      using Element = ElementFor<Stored>;
#pragma unroll
      for (int step = 0; step < kDepthSteps; ++step) {
        Words words;
        ldmatrix<false>(words, keys.plus(0, step * kStepColumns));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* const sums = scores[step % 2].values + 4 * half;
          if constexpr (Config::kIs8Bit) {
            mma_m16n8k16<Element>(sums, query_[step], to_float16<Stored, 0, 1>(words[half]),
                                  to_float16<Stored, 2, 3>(words[half]));
          } else {
            mma_m16n8k16<Element>(sums, query_[step], words[2 * half], words[2 * half + 1]);
          }
        }
      }
    });
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index)
      scores[0].values[index] += scores[1].values[index];
    return scores[0];
  }

  // Values count as zeros where `kept` is clear.
  FMHA_DEVICE void accumulate_pv(Output& out, const Scores& unrounded, const Stage& stage,
                                 int first_row, KeyHalves kept) const {
    for_each_group(stage, first_row, [&](auto tag, int group, Words& words) {
      using Stored = typename decltype(tag)::Type;
      using Element = ElementFor<Stored>;
      PackedFragment<Element, kDecodeBlockKeys> probs;
      probs.round_from(unrounded);
      float* const sums = out.values + 8 * group;
      const uint32_t near = words[0] & kept.words[0], far = words[1] & kept.words[1];
      if constexpr (Config::kIs8Bit) {
        mma_m16n8k16<Element>(sums, probs.words, to_float16<Stored, 0, 2>(near),
                              to_float16<Stored, 0, 2>(far));
        mma_m16n8k16<Element>(sums + 4, probs.words, to_float16<Stored, 1, 3>(near),
                              to_float16<Stored, 1, 3>(far));
      } else {
        mma_m16n8k16<Element>(sums, probs.words, near, far);
        mma_m16n8k16<Element>(sums + 4, probs.words, words[2] & kept.words[0],
                              words[3] & kept.words[1]);
      }
    });
  }

  // All ones for the keys whose values are finite in the warp's columns.
  FMHA_DEVICE KeyHalves finite_values(const Stage& stage, int first_row) const {
    KeyHalves found = {};
    for_each_group(stage, first_row, [&](auto tag, int, Words& words) {
#pragma unroll
      for (int index = 0; index < kWords; ++index)
        found.words[index % 2] |= non_finite_bits<typename decltype(tag)::Type>(words[index]);
    });
#pragma unroll
    for (uint32_t& word : found.words) {
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        word |= __shfl_xor_sync(kAllLanes, word, distance);
      word = (word & 0xffff ? 0 : 0xffff) | (word >> 16 ? 0 : 0xffff0000);
    }
    return found;
  }

 private:
  template <class Stored>
  using ElementFor = std::conditional_t<Config::kIs8Bit, Float16, Stored>;
  static constexpr int kWords = 2 * Config::kElementBytes;
  using Words = uint32_t[kWords];  // 16 keys by 16 columns.
  // A `SmemTile` counts in 16 bits.
  static constexpr int kGroupColumns = 8 * Config::kElementBytes,
                       kStepColumns = Config::kTeamWarps * kGroupColumns;

  FMHA_DEVICE uint32_t& word_of(int row, int index) {
    return query_[index / 2][index % 2 * 2 + row];
  }

  FMHA_DEVICE LanePlace<Stage> place(const Stage& stage, int row, int column) const {
    return LanePlace(stage, row, warp_ * kGroupColumns + column);
  }

  template <class Visit>
  FMHA_DEVICE void for_each_group(const Stage& stage, int first_row, Visit visit) const {
    const LanePlace values =
        place(stage, first_row + lane_index() % 16, Config::kIs8Bit ? 0 : lane_index() / 16 * 8);
    Config::with_stored_type(problem_.value_type, [&](auto tag) {
#pragma unroll
      for (int group = 0; group < kOutGroups; ++group) {
        Words words;
        ldmatrix<true>(words, values.plus(0, Config::kValueOffset / 2 + group * kStepColumns));
        visit(tag, group, words);
      }
    });
  }

  const ForwardProblem& problem_;
  const int warp_;
  uint32_t query_[kDepthSteps][4];
};

}  // namespace fmha::decode
