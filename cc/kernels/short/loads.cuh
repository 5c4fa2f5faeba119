// A CTA's way through its tiles, and their loads. Dead rows become zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/short/gemms.cuh"

namespace fmha::short_attention {

// `row_of(row)` gives its index in `array` from `first_row` on, or -1.
template <class RowOf>
FMHA_DEVICE void load_matrix(const Matrix& target, int groups, const void* array, int64_t first_row,
                             RowOf row_of) {
  const int shift = target.bytes > 64 ? 3 : 2;  // Eight lanes or four copy a row.
  const uint32_t thread = opaque(threadIdx.x);
  const int first_byte = (thread & (1 << shift) - 1) * 16;
  const char* const first = static_cast<const char*>(array) + first_row * target.bytes;
#pragma unroll 2
  for (int row = thread >> shift; row < groups * kWarpRows; row += blockDim.x >> shift) {
    const int index = row_of(row);
    const char* const source = row_address(first, index, target.bytes);
#pragma unroll 1
    for (int byte = first_byte; byte < target.stride - 16; byte += 16 << shift)
      cp_async(&target.at<uint4>(row, byte), source + byte, index >= 0 && byte < target.bytes);
  }
}

// One group of copies. `dout` may be null.
FMHA_DEVICE void load_tile(const ForwardProblem& problem, const void* dout,
                           const ShortLayout& layout, int index, char* stage) {
  const ShortTile tile(index, problem, layout);
  const Range keys = tile.visibility.live_keys(), tokens = tile.visibility.transposed().live_keys();
  const auto load_rows = [&](const ShortLayout::Matrix& matrix, const void* array, int step,
                             int gap) {
    const int64_t first =
        int64_t{tile.batch} * problem.queries * step + tile.key_head * (problem.group_heads + gap);
    load_matrix({stage, matrix}, layout.row_groups, array, first, [&](int row) {
      const auto [token, head] = layout.group_heads.divmod(row);
      return tokens.contains(token) ? token * step + head : -1;
    });
  };
  const auto load_keys = [&](const ShortLayout::Matrix& matrix, const void* array,
                             const BatchSharing& sharing) {
    const RowSteps steps = problem.key_steps;
    const int64_t first = int64_t{sharing.element_for(tile.batch)} * problem.keys * steps.token +
                          tile.key_head * steps.head;
    load_matrix({stage, matrix}, layout.key_groups, array, first,
                [&](int key) { return keys.contains(key) ? key * steps.token : -1; });
  };
  load_rows(layout.query, problem.query, problem.query_steps.token, problem.query_gap);
  load_keys(layout.key, problem.key, problem.key_batch);
  load_keys(layout.value, problem.value, problem.value_batch);
  if (dout) load_rows(layout.dout, dout, problem.query_heads, 0);
  cp_async_commit();
}

// All threads call `work(index, stage)` once a tile has come. With two stages, the next is then on
// its way.
template <class Work>
FMHA_DEVICE void for_each_tile(const ForwardProblem& problem, const void* dout,
                               const ShortLayout& layout, char* shared, Work work) {
  const int ahead = (layout.stages - 1) * gridDim.x;
  int offset = 0;
  if (ahead > 0) load_tile(problem, dout, layout, blockIdx.x, shared);
#pragma unroll 1
  for (int index = blockIdx.x; index < layout.tiles; index += gridDim.x) {
    const int other = ahead > 0 ? layout.stage_bytes - offset : 0;
    cp_async_wait<0>();
    __syncthreads();
    if (index < layout.tiles - ahead)
      load_tile(problem, dout, layout, index + ahead, shared + other);
    if (ahead == 0) cp_async_wait<0>(), __syncthreads();
    work(index, shared + offset);
    offset = other;
  }
}

}  // namespace fmha::short_attention
