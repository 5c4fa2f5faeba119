// Adds a bias to scores, straight from global memory through registers.
#pragma once

#include "core/mask/pair_arrays.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

// The bias of a lane's two rows. Load it before the scores are ready, and add it afterwards.
template <class Element, int kColumns>
class BiasFragment {
 public:
  // `rows` are the rows' first entries. `first_column` is a multiple of 8.
  FMHA_DEVICE void load(const BiasArray& bias, const int64_t (&rows)[kLaneRows], int first_column) {
    if (bias.is_float32) return load_floats(bias, rows, first_column);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto* chunks =
          reinterpret_cast<const uint4*>(static_cast<const Element*>(bias.values) + rows[row]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 chunk = __ldg(chunks + bias.chunk_at(first_column, 4 * group + quad_lane()));
        uint32_t (&words)[4] = words_[row][group];
        words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
      }
    }
  }

  // scores = scores * factor + bias, with the arguments of `load`. All lanes call this.
  FMHA_DEVICE void add_to(Fragment<kColumns>& scores, float factor, const BiasArray& bias,
                          const int64_t (&rows)[kLaneRows], int first_column) {
    if (bias.is_float32) {
      add_floats(scores, factor, 0);
      load_floats(bias, rows, first_column + kColumns / 2);
      return add_floats(scores, factor, kColumns / 8);
    }
#pragma unroll
    for (int index = 0; index < kLaneRows * kGroups; ++index) {
      const int row = index % kLaneRows, group = index / kLaneRows;
      quad_transpose(words_[row][group]);
#pragma unroll
      for (int slot = 0; slot < 8; ++slot) {
        float& score = scores.at(row, 8 * group + slot);
        score = fmaf(score, factor, unpack<Element>(words_[row][group][slot / 2], slot % 2));
      }
    }
  }

 private:
  static constexpr int kGroups = kColumns / 32;

  // The registers hold only half a block of these.
  FMHA_DEVICE void load_floats(const BiasArray& bias, const int64_t (&rows)[kLaneRows],
                               int first_column) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const uint2* pairs =
          reinterpret_cast<const uint2*>(bias.values) + rows[row] / 2 + quad_lane();
#pragma unroll
      for (int pair = 0; pair < 2 * kGroups; ++pair) {
        const uint2 both = __ldg(pairs + 4 * bias.chunk_at(first_column, pair));
        uint32_t* words = words_[row][pair / 2] + pair % 2 * 2;
        words[0] = both.x, words[1] = both.y;
      }
    }
  }

  FMHA_DEVICE void add_floats(Fragment<kColumns>& scores, float factor, int first_slot) {
#pragma unroll
    for (int index = 0; index < kLaneRows * 4 * kGroups; ++index) {
      const int row = index % kLaneRows, slot = index / kLaneRows;
      float& score = scores.at(row, first_slot + slot);
      score = fmaf(score, factor, __uint_as_float(words_[row][slot / 4][slot % 4]));
    }
  }

  // Unless every path sets them, ptxas reserves these registers through the caller's whole loop.
  uint32_t words_[kLaneRows][kGroups][4] = {};
};

}  // namespace fmha
