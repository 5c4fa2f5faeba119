// Quantizes a tile of one head's rows to FP8 or INT8. The tile waits in registers while its scale
// is found, so memory is read once.
#include "arch/vectors.cuh"
#include "kernels/quantize/instances.h"

namespace fmha::quantize {
namespace {

using Sharing = QuantizeProblem::Sharing;
// A lane has so many columns, of one row in each step.
constexpr int kLaneColumns = 8, kSteps = 4;
constexpr int kStepRows = QuantizeProblem::kTileTokens / kSteps;

// `kRowLanes` neighbouring lanes share a row.
template <class Element, int kRowLanes>
class TileRounder {
 public:
  FMHA_DEVICE explicit TileRounder(const QuantizeProblem& problem)
      : problem_(problem), column_(threadIdx.x % kRowLanes * kLaneColumns) {
    const auto [outer_and_tile, head] = problem.heads.divmod(blockIdx.x);
    const auto [outer, tile] = problem.tiles.divmod(outer_and_tile);
    head_ = outer * problem.heads.value() + head;
    first_token_ = tile * QuantizeProblem::kTileTokens + threadIdx.x / kRowLanes;
    first_row_ = (int64_t{outer} * problem.tokens + first_token_) * problem.heads.value() + head;
  }

  FMHA_DEVICE void run() {
    load();
    if (problem_.directions) write_products();
    float scale = 0.f;
    if (problem_.sharing == Sharing::kTile) scale = find_scale_of_tile();
    if (problem_.sharing == Sharing::kHead) scale = problem_.given_scales[head_];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (problem_.sharing == Sharing::kToken) {
        scale = scale_for(
            over_row(largest_in(step), [](float own, float other) { return fmaxf(own, other); }));
        if (exists(step) && column_ == 0) problem_.scales[row_of(step)] = scale;
      }
      store(step, __fdividef(1.f, scale));
    }
  }

 private:
  using Chunk = Vector<Element, kLaneColumns>;

  FMHA_DEVICE int64_t row_of(int step) const {
    return first_row_ + int64_t{step * kStepRows} * problem_.heads.value();
  }

  FMHA_DEVICE bool exists(int step) const {
    return first_token_ + step * kStepRows < problem_.tokens && column_ < problem_.size;
  }

  template <class Combine>
  static FMHA_DEVICE float over_row(float value, Combine combine) {
#pragma unroll
    for (int bit = 1; bit < kRowLanes; bit *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    }
    return value;
  }

  // Zeros if `array` is null.
  FMHA_DEVICE void read_own_columns(float (&target)[kLaneColumns], const float* array) const {
    const bool has_any = array && column_ < problem_.size;
#pragma unroll
    for (int index = 0; index < kLaneColumns; ++index) {
      target[index] = has_any ? array[int64_t{head_} * problem_.size + column_ + index] : 0.f;
    }
  }

  FMHA_DEVICE void load() {
    const Element* const input = static_cast<const Element*>(problem_.input) + column_;
    Chunk chunks[kSteps];
    bool is_live[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      chunks[step] =
          exists(step) ? Chunk::load_once(input + row_of(step) * problem_.size) : Chunk{};
      is_live[step] = exists(step) && (!problem_.is_live || problem_.is_live[row_of(step)]);
    }
    prefetch(input);
    float offsets[kLaneColumns];
    read_own_columns(offsets, problem_.offsets);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int index = 0; index < kLaneColumns; ++index) {
        values_[step][index] = is_live[step] ? chunks[step][index] - offsets[index] : 0.f;
      }
    }
  }

  // Brings a later CTA's tile into L2, since too few loads fit the registers to keep memory busy.
  // Of the eight lanes that share a line in each step, one asks for it.
  FMHA_DEVICE void prefetch(const Element* input) const {
    constexpr int kBytesAhead = 4 << 20;
    const int step = threadIdx.x % 8;
    const int64_t first = row_of(step) * problem_.size + kBytesAhead / sizeof(Element);
    const int64_t rows = int64_t{problem_.outer} * problem_.tokens * problem_.heads.value();
    if (step < kSteps && first + column_ < rows * problem_.size)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(input + first));
  }

  FMHA_DEVICE void write_products() const {
    float direction[kLaneColumns];
    read_own_columns(direction, problem_.directions);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float product = 0.f;
#pragma unroll
      for (int index = 0; index < kLaneColumns; ++index) {
        product += values_[step][index] * direction[index];
      }
      product = over_row(product, [](float own, float other) { return own + other; });
      if (exists(step) && column_ == 0) problem_.products[row_of(step)] = product;
    }
  }

  // Among the finite magnitudes.
  FMHA_DEVICE float largest_in(int step) const {
    float largest = 0.f;
#pragma unroll
    for (int index = 0; index < kLaneColumns; ++index) {
      const float size = fabsf(values_[step][index]);
      if (size < INFINITY) largest = fmaxf(largest, size);
    }
    return largest;
  }

  // As in jax_fmha/_xla/quantization.py.
  FMHA_DEVICE float scale_for(float largest) const {
    return fmaxf(largest, 1e-30f) * (problem_.out_type == DataType::kInt8 ? 1.f / 127 : 1.f / 448);
  }

  FMHA_DEVICE float find_scale_of_tile() const {
    __shared__ uint32_t of_warps[kStepRows * kRowLanes / kWarpSize];
    float own = 0.f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) own = fmaxf(own, largest_in(step));
    // Positive floats are ordered like their bits.
    uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(own));
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = bits;
    __syncthreads();
    for (const uint32_t other : of_warps) bits = max(bits, other);
    const float scale = scale_for(__uint_as_float(bits));
    if (threadIdx.x == 0) problem_.scales[blockIdx.x] = scale;
    return scale;
  }

  FMHA_DEVICE void store(int step, float factor) const {
    const auto word = [&](int first) {
      const auto at = [&](int index) { return values_[step][first + index] * factor; };
      return problem_.out_type == DataType::kInt8 ? pack_int8(at(0), at(1), at(2), at(3))
                                                  : pack_e4m3(at(0), at(1), at(2), at(3));
    };
    if (!exists(step)) return;
    const int64_t index = row_of(step) * problem_.size + column_;
    static_cast<uint2*>(problem_.out)[index / kLaneColumns] = {word(0), word(4)};
  }

  const QuantizeProblem& problem_;
  const int column_;
  int head_, first_token_;  // The former is counted through the outer axis.
  int64_t first_row_;
  float values_[kSteps][kLaneColumns];
};

template <class Element, int kRowLanes>
__global__ void __launch_bounds__(kStepRows* kRowLanes, kWarpSize / kRowLanes)
    quantize_tiles(const __grid_constant__ QuantizeProblem problem) {
  TileRounder<Element, kRowLanes>(problem).run();
}

template <class Element>
KernelImage image_for_size(int size) {
  if (size <= 64) return image_of(&quantize_tiles<Element, 8>, kStepRows * 8);
  if (size <= 128) return image_of(&quantize_tiles<Element, 16>, kStepRows * 16);
  return image_of(&quantize_tiles<Element, 32>, kStepRows * 32);
}

}  // namespace

KernelImage image_for(DataType input_type, int size) {
  return input_type == DataType::kFloat16 ? image_for_size<Float16>(size)
                                          : image_for_size<Bfloat16>(size);
}

}  // namespace fmha::quantize
