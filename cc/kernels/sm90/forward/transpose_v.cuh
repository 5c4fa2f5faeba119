// Transposes blocks of FP8 V, with a whole warpgroup: 8-bit WGMMAs take only K-major operands. It
// also puts the keys in the order that a `Fp8Fragment` needs.
#pragma once

#include "arch/ldmatrix.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

// Transposing pairs of bytes gives a lane two keys of two columns, and so from 16 keys its four
// slots of both. Half the lanes swap those columns, which spreads each stored matrix over all
// banks.
template <class Source, class Target>
class Transposer {
 public:
  FMHA_DEVICE Transposer(const Source* sources, const Target& targets, uint32_t warp, uint32_t lane)
      : from_(sources[0], lane, 8 * warp),
        to_(targets, 16 * warp + 2 * (lane % 8) + (lane / 4 % 2 ^ lane / 8 % 2), lane / 16 * 8),
        first_(lane < 16 ? 0x6420 : 0x7531) {}

  FMHA_DEVICE void transpose(uint32_t source_stage, uint32_t target_stage) const {
    constexpr int kAtOnce = 2;  // Of 32 keys each. The registers hold no more.
    const auto from = from_.moved(source_stage * Source::kAtoms * Source::kRows, 0);
    const auto to = to_.moved(0, target_stage * (Source::kRows / 2));
    const uint32_t second = first_ ^ 0x1111;
#pragma unroll
    for (uint32_t column = 0; column < 2 * Source::kColumns; column += 16 * kWarpgroupWarps) {
#pragma unroll
      for (int first = 0; first < Source::kRows / 32; first += kAtOnce) {
        uint32_t words[kAtOnce][4];
#pragma unroll
        for (int each = 0; each < kAtOnce; ++each)
          ldmatrix<true>(words[each], from.plus(32 * (first + each), column / 2));
#pragma unroll
        for (int each = 0; each < kAtOnce; ++each) {
          const uint32_t (&own)[4] = words[each];
          stmatrix(to.plus(column, 16 * (first + each)),
                   {__byte_perm(own[0], own[1], first_), __byte_perm(own[0], own[1], second),
                    __byte_perm(own[2], own[3], first_), __byte_perm(own[2], own[3], second)});
        }
      }
    }
  }

 private:
  const LanePlace<Source> from_;
  const LanePlace<Target> to_;
  const uint32_t first_;
};

template <class Config>
FMHA_DEVICE void transpose_values(const ScoreOptions& options, SharedStorage<Config>& shared,
                                  int warp) {
  const Transposer transposer(shared.values, shared.bytes.values, warp, lane_index());
  PipelineState<Config::kValueStages> state;
  PipelineState<Config::kPvStages> target_state;
  for (typename TileQueue<Config>::Position position;; position.advance()) {
    const int blocks = __shfl_sync(kAllLanes, shared.tiles.wait_for(position).blocks.count, 0);
    if (blocks == 0) return;
#pragma unroll 1
    for (int left = blocks; left > 0; --left, state.advance(), target_state.advance()) {
      Barrier& full = shared.bytes.pipeline.acquire(target_state);
      shared.value_pipeline.wait(state);
      __syncwarp();
      transposer.transpose(state.stage(), target_state.stage());
      if (Config::is_retry(options) && warp == 0 && lane_index() == 0) {
        shared.bytes.cleared_values[target_state.stage()] = shared.cleared_values[state.stage()];
      }
      fence_proxy_async();
      __syncwarp();
      shared.value_pipeline.release(state);
      if (lane_index() == 0) full.arrive();
    }
  }
}

}  // namespace fmha::sm90_forward
