// A warp's place in a CTA of the kernels for every GPU, and the shared memory of that CTA.
#pragma once

#include "kernels/sparse/slice.cuh"

namespace fmha::sparse {

class Team {
 public:
  FMHA_DEVICE explicit Team(const ForwardProblem& problem)
      : shape_(problem),
        index_(warp_index() / shape_.slices),
        slice_(warp_index() % shape_.slices) {}

  // Its 16 heads of the CTA's. It may get none.
  FMHA_DEVICE SparseTile share_of(SparseTile tile) const {
    tile.first_head += index_ * kTeamHeads;
    tile.heads = min(tile.heads - index_ * kTeamHeads, kTeamHeads);
    return tile;
  }

  FMHA_DEVICE int first_column() const { return slice_ * kSliceColumns; }

  // All teams read every stage, and one fills it.
  FMHA_DEVICE bool fills(int stage) const { return index_ == min(stage, shape_.teams - 1); }

  // A latent's value is in the same place as its key.
  FMHA_DEVICE StagedSlice& keys(int stage) const {
    return staged()[(stage * shape_.slices + slice_) * shape_.arrays];
  }
  FMHA_DEVICE StagedSlice& values(int stage) const { return (&keys(stage))[shape_.arrays - 1]; }

  // Of the stage's keys and then of its values, for a cache that has scales by token.
  FMHA_DEVICE float* scales(int stage) const {
    return reinterpret_cast<float*>(staged() + shape_.staged_slices()) + stage * 2 * kStepKeys;
  }

  // Adds up the slices' products, in their order. A barrier must come between two calls.
  template <int kCount>
  FMHA_DEVICE void sum(Fragment<kStepKeys> (&products)[kCount]) const {
    using Terms = float4[2 * kCount][kWarpSize];
    static_assert(sizeof(Terms) <= CtaShape::kSumBytes);
    if (shape_.slices == 1) return;
    Terms* const terms =
        reinterpret_cast<Terms*>(scales(CtaShape::kStages)) + index_ * shape_.slices;
#pragma unroll
    for (int index = 0; index < 2 * kCount; ++index) {
      float* const four = products[index / 2].values + index % 2 * 4;
      terms[slice_][index][lane_index()] = {four[0], four[1], four[2], four[3]};
      four[0] = four[1] = four[2] = four[3] = 0.f;
    }
    __syncthreads();
#pragma unroll 1
    for (int slice = 0; slice < shape_.slices; ++slice) {
#pragma unroll
      for (int index = 0; index < 2 * kCount; ++index) {
        float* const four = products[index / 2].values + index % 2 * 4;
        const float4 more = terms[slice][index][lane_index()];
        four[0] += more.x, four[1] += more.y, four[2] += more.z, four[3] += more.w;
      }
    }
  }

 private:
  static FMHA_DEVICE StagedSlice* staged() {
    static_assert(sizeof(StagedSlice) == CtaShape::kSliceBytes);
    extern __shared__ __align__(1024) unsigned char shared_bytes[];
    return reinterpret_cast<StagedSlice*>(shared_bytes);
  }

  const CtaShape shape_;
  const int index_, slice_;
};

}  // namespace fmha::sparse
