// Two-level accumulation of O, for the 8-bit consumer.
//
// The tensor cores truncate each FP8 product 13 bits below the accumulator. So every few blocks it
// is flushed to the float32 `o_accum` in memory, of which each thread has its own part. It then
// restarts not from zero but from the other side of it, which halves its size where values have a
// mean.
#pragma once

#include "arch/atomics.cuh"
#include "arch/ldmatrix.cuh"
#include "kernels/common/tile/fragment.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class TwoLevelAccumulator {
  static constexpr bool kIsInSmem = SharedStorage8Bit<Config>::kHasOAccum;
  static constexpr int kThreads = Config::kWgTiles * kWarpgroupThreads;
  static constexpr int kGroups = Config::kValueSize / 8;  // Of four floats.
  // A flush is spread over several blocks, in slices that each fit under one QK GEMM.
  static constexpr int kSliceGroups = kIsInSmem ? 8 : 4, kSlices = kGroups / kSliceGroups;
  static constexpr int kPeriod = (kIsInSmem ? 768 : 1024) / Config::kBlockN;
  // The first flush comes after a sum from zero, and is not spread. The next starts so much later.
  static constexpr int kFirstFlush = kPeriod / 2, kFirstGap = kPeriod - max(kSlices - 2, 0);
  static constexpr float kRestart = -0.75f;  // With -1, sums of noise would keep growing.
  static_assert(ForwardProblem::kMaxKeysWithoutOAccum / Config::kBlockN < kFirstFlush || kIsInSmem);

 public:
  // What shared memory holds of the slice that is due next.
  struct Slice {
    float4 groups[kSliceGroups];
  };

  Fragment<Config::kValueSize> recent;

  FMHA_DEVICE TwoLevelAccumulator(const ForwardProblem& problem, SharedStorage<Config>& shared)
      : problem_(problem), shared_(shared) {}

  FMHA_DEVICE void start_tile() {
    blocks_ = 0, slice_ = -kFirstFlush;
    flush_scales_[0] = flush_scales_[1] = 1 - kRestart;
  }

  // Until then, a PV GEMM must overwrite `recent`.
  FMHA_DEVICE bool is_started() const { return blocks_ > 0; }

  // A block ahead, since loads wait long behind the tensor cores' reads.
  FMHA_DEVICE void fetch(Slice& slice) const {
    if constexpr (kIsInSmem) {
      const float4* const next = o_accum() + (slice_ + 1) * kSliceGroups * kThreads;
      const uint32_t address = cute::cast_smem_ptr_to_uint(next);
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group)
        slice.groups[group] =
            load_shared_if(slice_ >= -1, address + group * kThreads * sizeof(float4));
    }
  }

  // Once a PV GEMM has finished, unless it is the tile's last.
  FMHA_DEVICE void finish_block(const Slice& fetched) {
    ++blocks_;
    if (++slice_ < 0) return;
    if (blocks_ == kFirstFlush) return flush_first();
    flush<0, kSlices>(fetched);
  }

  // What has been flushed stays as it is, and later flushes are scaled up.
  FMHA_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    if (!is_started()) return;
    recent.scale_rows(factors);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      flush_scales_[row] = __fdividef(flush_scales_[row], factors[row]);
    if (__builtin_expect(any_lane(fmaxf(flush_scales_[0], flush_scales_[1]) > 0x1p40f), false))
      rescale_o_accum();
  }

  // Leaves the whole sum in `recent`.
  FMHA_DEVICE void finish_tile() {
    const float units[] = {unit(0), unit(1)};
    const float4* const flushed = o_accum();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Without a branch now and then, ptxas loads so far ahead that it spills.
      if (group % (kIsInSmem ? 4 : 16) == 0 && !any_lane(blocks_ >= kFirstFlush)) return;
      const float4 four = flushed[group * kThreads];
      float* const sums = recent.values + 4 * group;
      sums[0] += four.x * units[0], sums[1] += four.y * units[0];
      sums[2] += four.z * units[1], sums[3] += four.w * units[1];
    }
  }

 private:
  // What the flushed sums stand to be multiplied by.
  FMHA_DEVICE float unit(int row) const { return __fdividef(1 - kRestart, flush_scales_[row]); }

  FMHA_DEVICE float4* o_accum() const {
    const uint32_t thread = (kIsInSmem ? threadIdx.x : opaque(threadIdx.x)) - kWarpgroupThreads;
    if constexpr (kIsInSmem) return shared_.bytes.o_accum + thread;
    float* const slot = problem_.o_accum + size_t{blockIdx.x} * ForwardProblem::kOAccumWords;
    return reinterpret_cast<float4*>(slot) + thread;
  }

  // Returns `old` plus what a group gives up as it restarts.
  FMHA_DEVICE float4 restart(int group, float factor, float4 old = {-0.f, -0.f, -0.f, -0.f}) {
    float* const sums = recent.values + 4 * group;
    const float share = (1 - factor) / (1 - kRestart);
    const float first = flush_scales_[0] * share, second = flush_scales_[1] * share;
    const float4 four = {fmaf(sums[0], first, old.x), fmaf(sums[1], first, old.y),
                         fmaf(sums[2], second, old.z), fmaf(sums[3], second, old.w)};
    sums[0] *= factor, sums[1] *= factor, sums[2] *= factor, sums[3] *= factor;
    return four;
  }

  // Each slice restarts from where it reaches its usual size by its next flush.
  FMHA_DEVICE void flush_first() {
    constexpr float kUsualBlocks = kPeriod / (1 - kRestart);
    float4* const flushed = o_accum();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int gap = kFirstGap + group / kSliceGroups;
      flushed[group * kThreads] = restart(group, (kUsualBlocks - gap) / kFirstFlush);
    }
    slice_ = -kFirstGap;
  }

  // Registers have no addresses, so each slice has its own code.
  template <int kFirst, int kCount>
  FMHA_DEVICE void flush(const Slice& fetched) {
    if constexpr (kCount == 1) {
#pragma unroll
      for (int index = 0; index < kSliceGroups; ++index) {
        const int group = kFirst * kSliceGroups + index;
        float4& flushed = o_accum()[group * kThreads];
        if constexpr (kIsInSmem) {
          flushed = restart(group, kRestart, fetched.groups[index]);
        } else {
          red_add4(&flushed.x, restart(group, kRestart));
        }
      }
      if (kFirst == kSlices - 1) slice_ = kFirst - kPeriod;
    } else if (slice_ < kFirst + kCount / 2) {
      flush<kFirst, kCount / 2>(fetched);
    } else {
      flush<kFirst + kCount / 2, kCount / 2>(fetched);
    }
  }

  // Before the scaled sums overflow. It moves only the scales' exponents, so no row's bits
  // change for another's sake.
  FMHA_DEVICE void rescale_o_accum() {
    float powers[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const uint32_t bits = __float_as_uint(flush_scales_[row]);
      powers[row] = __fdividef(1.f, __uint_as_float(bits & 0x7f800000));
      flush_scales_[row] = __uint_as_float((bits & 0x007fffff) | 0x3f800000);
    }
#pragma unroll 1
    for (int group = 0; blocks_ >= kFirstFlush && group < kGroups; ++group) {
      float4& four = o_accum()[group * kThreads];
      four = {four.x * powers[0], four.y * powers[0], four.z * powers[1], four.w * powers[1]};
    }
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  float flush_scales_[kLaneRows];  // With which a flush adds `recent` to `o_accum`.
  int blocks_;                     // Of the tile, so far.
  int slice_;  // The one that was flushed last, or minus the blocks until the next.
};

}  // namespace fmha::sm90_forward
