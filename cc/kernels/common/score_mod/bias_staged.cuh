// A 16-bit bias that goes through a warp's own shared memory, a block ahead of its use. It holds no
// registers on the way, and `ldmatrix` hands it out in the scores' layout.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/ldmatrix.cuh"
#include "core/mask/pair_arrays.h"
#include "kernels/common/tile/fragment.cuh"

namespace fmha {

template <int kKeys>
using BiasBuffers = SmemTile<kWarpRows, kKeys>[2];

// It stands in for a `BiasFragment`. All lanes call all of it.
template <class Element, int kKeys>
class StagedBias {
 public:
  StagedBias() = default;
  FMHA_DEVICE explicit StagedBias(BiasBuffers<kKeys>& buffers) : buffers_(&buffers) {}

  // Blocks go from the last to the first. `has_next` says that the one before this follows.
  FMHA_DEVICE void load(const BiasArray& bias, const int64_t (&rows)[kLaneRows], int first_key,
                        bool has_next) {
    if (!is_on_its_way_) start(bias, rows, first_key), cp_async_commit();
    if (has_next) start(bias, rows, first_key - kKeys);
    cp_async_commit();
    is_on_its_way_ = has_next;
  }

  FMHA_DEVICE void add_to(Fragment<kKeys>& scores, float factor, const BiasArray&,
                          const int64_t (&)[kLaneRows], int first_key) {
    cp_async_wait<1>();
    __syncwarp();
    const LanePlace place(buffer_of(first_key), lane_index() % 16, lane_index() / 16 * 8);
#pragma unroll
    for (int column = 0; column < kKeys; column += 16) {
      uint32_t words[4];
      ldmatrix<false>(words, place.plus(0, column));
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        float& score = scores.values[column / 2 + index];
        score = fmaf(score, factor, unpack<Element>(words[index / 2], index % 2));
      }
    }
    __syncwarp();
  }

 private:
  FMHA_DEVICE auto& buffer_of(uint32_t first_key) const {
    return (*buffers_)[first_key / kKeys % 2];
  }

  FMHA_DEVICE void start(const BiasArray& bias, const int64_t (&rows)[kLaneRows],
                         int first_key) const {
    // Odd rows start with the other half of a swizzle atom, or two rows would share their banks.
    const int own_chunk = opaque(threadIdx.x) % 8;
#pragma unroll
    for (int group = 0; group < kKeys / 32; ++group) {
      const int chunk = own_chunk ^ 4 * group;
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const auto* first = static_cast<const Element*>(bias.values) + rows[row];
        cp_async(&buffer_of(first_key).chunk_at(row_in_warp(row), chunk * BiasArray::kChunkColumns),
                 reinterpret_cast<const uint4*>(first) + bias.chunk_at(first_key, chunk), true);
      }
    }
  }

  BiasBuffers<kKeys>* buffers_;
  bool is_on_its_way_ = false;
};

}  // namespace fmha
