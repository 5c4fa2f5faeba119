// Widens blocks of an 8-bit KV cache to 16 bits, with a whole warpgroup.
//
// The bytes land in the first half of a block's buffer, and are widened in place, from the last
// swizzle atom to the first. So the pipelines are as deep as with 16 bits, and the consumers are
// the same.
#pragma once

#include "arch/cache_bytes.cuh"
#include "arch/ldmatrix.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

template <class Config>
class Widener {
 public:
  FMHA_DEVICE Widener(const ForwardProblem& problem, SharedStorage<Config>& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

  FMHA_DEVICE void run() {
    for (typename TileQueue<Config>::Position position;; position.advance()) {
      const int blocks = __shfl_sync(kAllLanes, shared_.tiles.wait_for(position).blocks.count, 0);
      if (blocks == 0) return;
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        State of_keys = state_;
#pragma unroll 1
        for (int part = 0; part < Config::kParts; ++part, of_keys.advance()) widen_keys(of_keys);
#pragma unroll 1
        for (int part = 0; part < Config::kParts; ++part, state_.advance()) widen_values(state_);
      }
    }
  }

 private:
  using Value = typename Config::Prob;
  using State = PipelineState<Config::kKeyStages>;
  static constexpr int kOwnRows = Config::kBlockN / kWarpgroupWarps;
  static constexpr int kAllWarps = 5;  // A named barrier.

  FMHA_DEVICE void widen_keys(State at) {
    shared_.key_landing.landed[at.stage()].wait(at.phase());
    widen<typename Config::QkElement, false>(problem_.key_type, shared_.keys[at.stage()], nullptr);
    pass_on(shared_.key_pipeline.full(at));
  }

  FMHA_DEVICE void widen_values(State at) {
    auto& values = shared_.values[at.stage()];
    shared_.value_landing.landed[at.stage()].wait(at.phase());
    if (Config::kStagesScales && problem_.value_scales.is_by_row) {
      widen<Value, true>(problem_.value_type, values, shared_.value_landing.scales[at.stage()]);
    } else {
      widen<Value, false>(problem_.value_type, values, nullptr);
    }
    if (!Config::kIsMla && Config::is_retry(problem_.options)) {
      cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kAllWarps);
      if (warp_ < Config::kBlockN / kWarpSize)
        shared_.cleared_values[at.stage()].template clear<Value>(values, warp_);
    }
    pass_on(shared_.value_pipeline.full(at));
  }

  static FMHA_DEVICE void pass_on(Barrier& full) {
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == 0) full.arrive();
  }

  // A lane makes one row of a swizzle atom at a time, so the swizzle keeps it clear of its
  // neighbours' banks. Two lanes share an atom of bytes, unless a row has only half of one.
  template <class Element, bool kScales, class Block>
  FMHA_DEVICE void widen(DataType type, Block& block, const float* scales) const {
    constexpr int kRowLanes = min(Block::kAtoms, 2), kRowsAtOnce = kWarpSize / kRowLanes;
    with_byte_type(type, [&](auto tag) {
      using Byte = typename decltype(tag)::Type;
#pragma unroll 1
      for (int first_row = 0; first_row < kOwnRows; first_row += kRowsAtOnce) {
        // Addresses that were kept from one block to the next would spill.
        const uint32_t lane = opaque(threadIdx.x) % kWarpSize, half = lane / kRowsAtOnce;
        const uint32_t row = warp_ * kOwnRows + first_row + lane % kRowsAtOnce;
        const float scale = kScales ? scales[row] : 1.f;
#pragma unroll 1
        for (int atom = (Block::kAtoms - 1) / 2; atom >= 0; --atom) {
          const LanePlace from(block, row, atom * SwizzleAtom::kColumns + 32 * half);
          uint4 bytes[4];
#pragma unroll
          for (int index = 0; index < 4; ++index)
            bytes[index] = load_shared(from.plus(0, 8 * index));
          __syncwarp();
          if (Block::kAtoms % kRowLanes != 0 && 2 * atom + half == Block::kAtoms) continue;
          const LanePlace to(block, row, (2 * atom + half) * SwizzleAtom::kColumns);
#pragma unroll
          for (int index = 0; index < 4; ++index) {
            const uint4 own = bytes[index];
            store_shared(to.plus(0, 16 * index),
                         widened<Element, Byte, kScales>(own.x, own.y, scale));
            store_shared(to.plus(0, 16 * index + 8),
                         widened<Element, Byte, kScales>(own.z, own.w, scale));
          }
        }
      }
    });
  }

  template <class Element, class Byte, bool kScales>
  static FMHA_DEVICE uint4 widened(uint32_t first, uint32_t second, float scale) {
    const auto finish = [&](uint32_t halves) {
      if (std::is_same_v<Element, Float16> && !kScales) return halves;
      const float low = unpack<Float16>(halves, false), high = unpack<Float16>(halves, true);
      // Without a scale, bfloat16 holds all their bits.
      return kScales ? pack<Element>(low * scale, high * scale)
                     : __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    };
    return {finish(to_float16<Byte, 0, 1>(first)), finish(to_float16<Byte, 2, 3>(first)),
            finish(to_float16<Byte, 0, 1>(second)), finish(to_float16<Byte, 2, 3>(second))};
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int warp_;
  State state_;
};

}  // namespace fmha::sm90_forward
