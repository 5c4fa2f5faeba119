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
FMHA_DEVICE void transpose_block(const Source& source, Target& target, int warp) {
  constexpr int kAtOnce = Source::kRows / 32;
  const int lane = lane_index(), own_row = lane % 8;
  const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int own_column = 2 * own_row + (own_row / 4 ^ lane / 8 % 2);
  const LanePlace from(source, lane, 8 * warp);
  const LanePlace to(target, 16 * warp + own_column, lane / 16 * 8);
#pragma unroll
  for (uint32_t column = 0; column < 2 * Source::kColumns; column += 16 * kWarpgroupWarps) {
    uint32_t words[kAtOnce][4];
#pragma unroll
    for (int each = 0; each < kAtOnce; ++each)
      ldmatrix<true>(words[each], from.plus(32 * each, column / 2));
#pragma unroll
    for (int each = 0; each < kAtOnce; ++each) {
      const uint32_t (&own)[4] = words[each];
      stmatrix(to.plus(column, 16 * each),
               {__byte_perm(own[0], own[1], first), __byte_perm(own[0], own[1], second),
                __byte_perm(own[2], own[3], first), __byte_perm(own[2], own[3], second)});
    }
  }
}

template <class Config>
FMHA_DEVICE void transpose_values(const ScoreOptions& options, SharedStorage<Config>& shared,
                                  int warp) {
  PipelineState<Config::kKeyStages> state;
  PipelineState<2> target_state;
  for (typename TileQueue<Config>::Position position;; position.advance()) {
    const int blocks = __shfl_sync(kAllLanes, shared.tiles.wait_for(position).blocks.count, 0);
    if (blocks == 0) return;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, state.advance(), target_state.advance()) {
      Barrier& full = shared.bytes.pipeline.acquire(target_state);
      shared.value_pipeline.wait(state);
      __syncwarp();
      transpose_block(shared.values[state.stage()], shared.bytes.values[target_state.stage()],
                      warp);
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
