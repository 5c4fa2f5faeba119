// The soft cap: logit = cap * tanh(score * scale / cap).
#pragma once

#include "core/dispatch/features.h"
#include "kernels/common/score_mod/hooks.cuh"

namespace fmha::score_mod {

struct SoftCap {
  static constexpr Feature kFeature = kSoftCap;
  static constexpr bool kSaturates = true, kStashes = true, kIsShift = false;

  static FMHA_DEVICE float factor_after(const ScoreOptions& options) { return options.soft_cap; }

  static FMHA_DEVICE float forward(float score, float factor_over_cap) {
    return fast_tanh(score * factor_over_cap);
  }
  // Plus `offset`, which costs nothing here.
  static FMHA_DEVICE float derivative(float tanh, float offset) {
    return fmaf(-tanh, tanh, 1.f + offset);
  }

  template <class Config>
  struct Forward : ForwardHooks {
    FMHA_DEVICE void apply(const ScoreOptions& options, Fragment<Config::kBlockN>& scores,
                           float factor, int) const {
      const float factor_over_cap = __fdividef(factor, options.soft_cap);
#pragma unroll
      for (float& score : scores.values) score = forward(score, factor_over_cap);
    }

    FMHA_DEVICE void apply(const ScoreOptions& options, Fragment<Config::kBlockN>& scores,
                           float factor, int first_key, Fragment<Config::kBlockN>& tangents) const {
      apply(options, scores, factor, first_key);
#pragma unroll
      for (int index = 0; index < Config::kBlockN / 2; ++index)
        tangents.values[index] *= derivative(scores.values[index], 0.f);
    }
  };

  // No registers are left for the derivatives, which wait in shared memory.
  template <class Config>
  struct Backward : BackwardHooks {
    template <class Step>
    FMHA_DEVICE void apply(const Step& step, Fragment<Config::kBlockM>& scores,
                           float factor) const {
      const float factor_over_cap = __fdividef(factor, step.options().soft_cap);
      step.buffers.wait_for_ds_buffer();
#pragma unroll
      for (int group = 0; group < Config::kBlockM / 16; ++group) {
        uint32_t words[4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          float* const pair = scores.values + 8 * group + 2 * word;
          pair[0] = forward(pair[0], factor_over_cap), pair[1] = forward(pair[1], factor_over_cap);
          words[word] = pack_derivatives(pair[0], pair[1]);
        }
        spare_memory(step, group) = {words[0], words[1], words[2], words[3]};
      }
    }

    template <class Step>
    FMHA_DEVICE void differentiate(const Step& step, Fragment<Config::kBlockM>& ds) const {
#pragma unroll
      for (int group = 0; group < Config::kBlockM / 16; ++group) {
        const uint4 four = spare_memory(step, group);
        const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          ds.values[8 * group + index] *= unpack_derivative(words[index / 2], index % 2);
        }
      }
      __syncwarp();
    }
  };

 private:
  // The warp's own rows of the buffer that its dS will go to.
  template <class Step>
  static FMHA_DEVICE uint4& spare_memory(const Step& step, int group) {
    auto& atom = step.buffers.ds_buffer().chunks[group / 4];
    return atom[step.buffers.first_key_of_warp() + group % 4 * 4 + lane_index() / 8]
               [lane_index() % 8];
  }

  // The cap's derivative in 16 bits: four of exponent and twelve of significand. float16's ten
  // would add as much error as rounding dS does. Adding `kOffset` keeps it within those exponents.
  // NaN is lost, but that pair's P is NaN too.
  static constexpr float kOffset = 0x1p-14f;

  static FMHA_DEVICE uint32_t pack_derivatives(float low_tanh, float high_tanh) {
    const auto bits = [](float tanh) {  // Shifts the five constant bits out, and rounds.
      return __float_as_uint(derivative(tanh, kOffset)) * 32 + 0x8000;
    };
    return __byte_perm(bits(low_tanh), bits(high_tanh), 0x7632);
  }

  static FMHA_DEVICE float unpack_derivative(uint32_t word, int half) {
    constexpr uint32_t kStoredBits = 0xffff << 11, kHighExponent = 0x70 << 23;
    return __uint_as_float(((half ? word >> 5 : word << 11) & kStoredBits) | kHighExponent) -
           kOffset;
  }
};

}  // namespace fmha::score_mod
