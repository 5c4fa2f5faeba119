// The kernel of all three passes: a CTA's way through its tiles. It is bound by memory, or by
// latency if tiles are few. An SM runs as many CTAs as fit.
#pragma once

#include "kernels/short/loads.cuh"

namespace fmha::short_attention {

template <class Work, class Operand, bool kIsChunked>
__global__ void __launch_bounds__(kWarpgroupThreads,
                                  warps_per_sm(sizeof(Operand), Work::kPass, kIsChunked) /
                                      kWarpgroupWarps)
    attention_short(const __grid_constant__ Params<typename Work::Problem> params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  char* const shared = reinterpret_cast<char*>(shared_bytes);
  const ForwardProblem& problem = forward_of(params.problem);
  const ShortLayout& layout = params.layout;
  Work work(params, shared);
  // With two stages, the next tile is on its way during the work.
  const int ahead = kIsChunked ? 0 : (layout.stages - 1) * gridDim.x;
  int offset = 0;
#pragma unroll 1
  for (int index = blockIdx.x - ahead; index < layout.tiles; index += gridDim.x) {
    const int other = ahead > 0 ? layout.stage_bytes - offset : 0;
    if constexpr (!kIsChunked) {
      cp_async_wait<0>();
      __syncthreads();
      if (index < layout.tiles - ahead)
        load_chunk(problem, {shared + other, layout, 0}, {index + ahead, layout}, layout.present);
      if (ahead == 0) cp_async_wait<0>(), __syncthreads();
    }
    if (index >= 0) {
      const ShortTile tile(index, layout);
      work.run(tile, Stage<kIsChunked>{problem, layout, tile, shared + offset});
    }
    offset = other;
  }
}

template <template <class> class Work>
KernelImage image_for(DataType type, bool is_chunked) {
  const auto of_type = [&](auto operand) {
    using Operand = decltype(operand);
    return image_of(is_chunked ? &attention_short<Work<Operand>, Operand, true>
                               : &attention_short<Work<Operand>, Operand, false>,
                    kWarpgroupThreads);
  };
  return type == DataType::kFloat32   ? of_type(Tf32{})
         : type == DataType::kFloat16 ? of_type(Float16{})
                                      : of_type(Bfloat16{});
}

}  // namespace fmha::short_attention
