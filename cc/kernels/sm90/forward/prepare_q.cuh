// What a consumer may do to a tile's Q before its first GEMM. A warp takes its own 16 rows.
#pragma once

#include "arch/narrowing.cuh"
#include "kernels/common/tile/forward/q_in_regs.cuh"
#include "kernels/common/tile/fragment.cuh"

namespace fmha::sm90_forward {

// To float16 and in place, for keys that are widened to that type. Returns what a lane's rows of S
// stand to be multiplied by. The caller must make the writes visible to the tensor cores.
template <class QueryTile>
FMHA_DEVICE RowFactors narrow_queries(QueryTile& queries, int first_row) {
  RowFactors units;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const auto for_each_chunk = [&](auto visit) {
#pragma unroll 3
      for (int column = 8 * quad_lane(); column < QueryTile::kColumns; column += 32)
        visit(queries.chunk_at(first_row + row_in_warp(row), column));
    };
    RowNarrower narrower;
    for_each_chunk([&](uint4 chunk) {
      narrower.add(chunk.x), narrower.add(chunk.y), narrower.add(chunk.z), narrower.add(chunk.w);
    });
    units.of_row[row] = narrower.find_unit();
    for_each_chunk([&](uint4& chunk) {
      const uint4 old = chunk;
      chunk = {narrower(old.x), narrower(old.y), narrower(old.z), narrower(old.w)};
    });
  }
  return units;
}

}  // namespace fmha::sm90_forward
