// A CTA's way through its tiles, and their loads. Dead rows become zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/short/gemms.cuh"

namespace fmha::short_attention {

// A whole warp.
FMHA_DEVICE void load_operand(const ShortLayout::Operand& operand, const ShortTile& tile,
                              Range live, char* stage) {
  const char* const first = operand.first +
                            operand.sharing.element_for(tile.batch) * operand.element_bytes +
                            int64_t{tile.key_head} * operand.head_bytes;
  const Matrix target(stage, operand);
  const int shift = operand.log_row_lanes, first_row = lane_index() >> shift;
  const int step = kWarpSize >> shift, length = max(live.end - live.begin, 0);
#pragma unroll 1
  for (int byte = (lane_index() - (first_row << shift)) * 16; byte < operand.stride - 16;
       byte += 16 * kWarpSize) {
    const int own_length = byte < operand.bytes ? length : 0;
#pragma unroll 1
    for (int pair = first_row; pair < operand.rows; pair += 2 * step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = pair + half * step;
        const auto [token, head] = operand.group_heads.divmod(row);
        cp_async(&target.at<uint4>(row, byte),
                 fused_row_address(first + byte, token * operand.token_rows + head, operand.bytes),
                 is_below(token - live.begin, own_length));
      }
    }
  }
}

// One group of copies. Each warp takes whole operands, so that few work out the same addresses.
FMHA_DEVICE void load_tile(const ForwardProblem& problem, const ShortLayout& layout, int index,
                           char* stage) {
  const ShortTile tile(index, layout);
  const ShortVisibility visibility = layout.visibility_of(problem, tile.batch);
#pragma unroll 1
  for (int each = warp_index(); each < layout.operand_count; each += blockDim.x / kWarpSize) {
    const ShortLayout::Operand& operand = layout.operands[each];
    const Range live = layout.packing.elements > 1
                           ? layout.packing.tokens_of(tile.batch, operand.is_of_keys)
                       : operand.is_of_keys ? visibility.keys
                                            : visibility.tokens;
    load_operand(operand, tile, live, stage);
  }
  cp_async_commit();
}

// All threads call `work(tile, stage)` once a tile has come. With two stages, the next is then on
// its way.
template <class Work>
FMHA_DEVICE void for_each_tile(const ForwardProblem& problem, const ShortLayout& layout,
                               char* shared, Work work) {
  const int ahead = (layout.stages - 1) * gridDim.x;
  int offset = 0;
#pragma unroll 1
  for (int index = blockIdx.x - ahead; index < layout.tiles; index += gridDim.x) {
    const int other = ahead > 0 ? layout.stage_bytes - offset : 0;
    cp_async_wait<0>();
    __syncthreads();
    if (index < layout.tiles - ahead) load_tile(problem, layout, index + ahead, shared + other);
    if (ahead == 0) cp_async_wait<0>(), __syncthreads();
    if (index >= 0) work(ShortTile(index, layout), Stage{shared + offset, layout});
    offset = other;
  }
}

}  // namespace fmha::short_attention
