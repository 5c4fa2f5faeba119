// The loads of a tile's operands. Dead rows become zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/short/gemms.cuh"

namespace fmha::short_attention {

// The same columns of a tile's operands, in shared memory. Mostly these are all the columns.
struct Chunk {
  char* stage;
  const ShortLayout& layout;
  int first_byte;

  FMHA_DEVICE Matrix operator[](int operand) const {
    return {stage, layout.operands[operand], first_byte};
  }
};

// A whole warp, which is number `part` of those that share the rows.
FMHA_DEVICE void load_operand(const Chunk& chunk, int index, const ShortTile& tile, Range live,
                              int part) {
  const ShortLayout::Operand& operand = chunk.layout.operands[index];
  const char* const first = operand.first +
                            operand.sharing.element_for(tile.batch) * operand.element_bytes +
                            tile.key_block * operand.partial_bytes +
                            int64_t{tile.key_head} * operand.head_bytes + chunk.first_byte;
  const Matrix target = chunk[index];
  const int shift = operand.log_row_lanes, lane_row = lane_index() >> shift;
  const int step = kWarpSize >> shift, length = max(live.end - live.begin, 0);
  const int first_row = operand.is_of_keys ? tile.first_key : tile.first_row;
#pragma unroll 1
  for (int byte = (lane_index() - (lane_row << shift)) * 16; byte < operand.stride - 16;
       byte += 16 * kWarpSize) {
    const int own_length = byte < target.bytes ? length : 0;
#pragma unroll 1
    for (int pair = lane_row + 2 * step * part; pair < operand.rows;
         pair += 2 * step << chunk.layout.log_copying_warps) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = pair + half * step;
        const auto [token, head] = operand.group_heads.divmod(first_row + row);
        cp_async(&target.at<uint4>(row, byte),
                 fused_row_address(first + byte, token * operand.token_rows + head, operand.bytes),
                 is_below(token - live.begin, own_length));
      }
    }
  }
}

// One group of copies, by all threads.
FMHA_DEVICE void load_chunk(const ForwardProblem& problem, const Chunk& chunk,
                            const ShortTile& tile, Range operands) {
  const ShortLayout& layout = chunk.layout;
  const ShortVisibility visibility = layout.visibility_of(problem, tile.batch);
  const int warp = warp_index(), shift = layout.log_copying_warps;
#pragma unroll 1
  for (int index = operands.begin + (warp >> shift); index < operands.end;
       index += blockDim.x / kWarpSize >> shift) {
    const bool is_of_keys = layout.operands[index].is_of_keys;
    const Range live = layout.packing.elements > 1
                           ? layout.packing.tokens_of(tile.batch, is_of_keys)
                       : is_of_keys ? visibility.keys
                                    : visibility.tokens;
    load_operand(chunk, index, tile, live, warp - (warp >> shift << shift));
  }
  cp_async_commit();
}

// A tile's operands. Unless it `kIsChunked`, they have all been loaded. All threads call all of
// this.
template <bool kIsChunked>
struct Stage {
  const ForwardProblem& problem;
  const ShortLayout& layout;
  const ShortTile& tile;
  char* first;

  // These call `visit(chunk)`: for Q and K, or for V and dO, with any tangents.

  template <class Visit>
  FMHA_DEVICE void along_head(Visit visit) const {
    along({layout.present.begin, ShortLayout::kValue}, visit);
  }

  template <class Visit>
  FMHA_DEVICE void along_value(Visit visit, int first_operand = ShortLayout::kValue) const {
    along({first_operand, layout.present.end}, visit);
  }

 private:
  template <class Visit>
  FMHA_DEVICE void along(Range operands, Visit visit) const {
    if constexpr (kIsChunked) {
#pragma unroll 1
      for (int byte = 0; byte < layout.operands[operands.begin].bytes; byte += layout.chunk_bytes) {
        const Chunk chunk = {first, layout, byte};
        __syncthreads();
        load_chunk(problem, chunk, tile, operands);
        cp_async_wait<0>();
        __syncthreads();
        visit(chunk);
      }
    } else {
      visit(Chunk{first, layout, 0});
    }
  }
};

}  // namespace fmha::short_attention
