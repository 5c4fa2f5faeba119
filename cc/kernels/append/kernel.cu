// Appends a step's tokens to the paged KV cache. A CTA has some rows of one token.
#include <cuda_fp8.h>

#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "kernels/append/instances.h"

namespace fmha::append {
namespace {

using Chunk = float[kChunkColumns];
constexpr int kLaneChunks = kMaxHeadSize / kChunkColumns / kWarpSize;

FMHA_DEVICE void load(DataType type, const void* array, int64_t index, Chunk& values) {
  const auto widen = [&](auto vector, int first, int count) {
#pragma unroll
    for (int each = 0; each < count; ++each) values[first + each] = vector[each];
  };
  if (type == DataType::kFloat32) {
    const float* const first = static_cast<const float*>(array) + index;
    widen(Vector<float, 4>::load(first), 0, 4), widen(Vector<float, 4>::load(first + 4), 4, 4);
    return;
  }
  const uint4 bits = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(array) + index);
  if (type == DataType::kFloat16) {
    widen(Vector<Float16, 8>{bits}, 0, 8);
  } else {
    widen(Vector<Bfloat16, 8>{bits}, 0, 8);
  }
}

FMHA_DEVICE uint32_t pack_bytes(DataType type, const float* four) {
  if (type == DataType::kE4m3) return pack_e4m3(four[0], four[1], four[2], four[3]);
  if (type == DataType::kInt8) return pack_int8(four[0], four[1], four[2], four[3]);
  return __nv_fp8x4_e5m2(float4{four[0], four[1], four[2], four[3]}).__x;  // It saturates too.
}

// Quotients of 16-bit tokens are often ties. These two round as XLA does, so that `write_pages`
// breaks them alike.

FMHA_DEVICE float scale_for(float row_max, DataType type) {
  return row_max * (type == DataType::kE4m3   ? 1.f / 448
                    : type == DataType::kInt8 ? 1.f / 127
                                              : 1.f / 57344);
}

FMHA_DEVICE float divided(float value, float scale) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(value) : "f"(scale));
  return value;
}

// The last sequence that starts at or before a token, with a whole warp.
FMHA_DEVICE int sequence_of(const Offsets& offsets, int element, int token) {
  int first = 0;
#pragma unroll 1
  for (int count = offsets.sequences; count > 1;) {
    const int stride = ceil_div(count, kWarpSize), own = lane_index() * stride;
    const bool starts_before = own < count && offsets.at(element, first + own) <= token;
    const int skipped = (31 - __clz(__ballot_sync(kAllLanes, starts_before) | 1)) * stride;
    first += skipped, count = min(stride, count - skipped);
  }
  return first;
}

class Token {
 public:
  FMHA_DEVICE Token(const Params& params, int index)
      : params_(params),
        problem_(params.problem),
        step_(params.step),
        index_(index),
        element_(params.queries.divmod(index).quotient) {}

  // Returns false for a token of no sequence.
  FMHA_DEVICE bool locate() {
    const Pages& pages = problem_.pages;
    const int token = index_ - element_ * problem_.queries;
    int sequence = element_;
    Range queries = {0, problem_.queries};
    if (const Offsets& offsets = problem_.query_offsets; offsets.values) {
      const int index = sequence_of(offsets, element_, token);
      sequence = element_ * offsets.sequences + index;
      queries = {offsets.at(element_, index), offsets.at(element_, index + 1)};
    }
    // Unlike attention, this does not clamp the length: the token would replace an older one.
    const int position = max(pages.lengths[sequence], 0) - (queries.end - token);
    const int page = pages.page_of(sequence, position, {0, problem_.keys});
    if (step_.rotary.size > 0) {
      const int depth = step_.draft_depths.at(element_, 0, token, -1);
      angle_ = step_.rotary.positions.at(
          element_, 0, token, depth < 0 ? position : position - (token - queries.begin) + depth);
    }
    page_ = page, position_ = position;
    return queries.contains(token);
  }

  // All lanes of a warp, of which some may be past the last row.
  FMHA_DEVICE void write(int row) const {
    const Row own = row_at(row);
    Chunk chunks[kLaneChunks] = {};
#pragma unroll
    for (int index = 0; index < kLaneChunks; ++index) {
      const int column = column_of(index);
      if (column >= own.size) continue;
      load(problem_.query_type, own.source, own.first + column, chunks[index]);
      if (own.kind == kValue || step_.rotary.size == 0) continue;
      if (!is_below(angle_, step_.rotary.max_positions)) {
#pragma unroll
        for (float& value : chunks[index]) value = NAN;
      } else if (column < step_.rotary.size) {
        rotate(own, column, chunks[index]);
      }
    }
    const bool is_key = own.kind == kKey;
    const NewTokens& tokens = is_key ? step_.keys : step_.values;
    const DataType type = own.kind == kQuery ? problem_.query_type
                          : is_key           ? problem_.key_type
                                             : problem_.value_type;
    float scale =
        step_.keys.pool_scales || step_.values.pool_scales ? scale_for(row_max(chunks), type) : 1.f;
    const bool has_slot =
        is_below(position_, problem_.keys) && is_below(page_, problem_.pages.count);
    if (own.size == 0 || (own.kind != kQuery && !has_slot)) return;

    void* target = const_cast<void*>(problem_.query);
    int64_t first = own.first;
    if (own.kind != kQuery) {
      const int pool = (is_key ? problem_.key_batch : problem_.value_batch).element_for(element_);
      const int in_pool =
          problem_.pages.row_of(problem_.pages.first_row(pool, own.head), page_, position_);
      target = tokens.pool, first = int64_t{in_pool} * own.size;
      if (!tokens.pool_scales) {
        scale = (is_key ? step_.key_scales : step_.value_scales).at(element_, own.head, 0, 1.f);
      } else if (first_column() == 0) {
        tokens.pool_scales[in_pool] = scale;
      }
    }
#pragma unroll
    for (int index = 0; index < kLaneChunks; ++index) {
      if (column_of(index) < own.size)
        store(type, target, first + column_of(index), chunks[index], scale);
    }
  }

  // A prompt's last Q tile reaches into padding, where dirty scratch could sway its rounding.
  FMHA_DEVICE void clear_query(int row) const {
    if (row >= params_.query_rows) return;
    const Row own = row_at(row);
#pragma unroll 1
    for (int index = 0; index < kLaneChunks && column_of(index) < own.size; ++index) {
      const Chunk zeros = {};
      store_rounded(problem_.query_type, const_cast<void*>(problem_.query),
                    own.first + column_of(index), zeros);
    }
  }

 private:
  enum Kind { kQuery, kKey, kValue };

  struct Row {
    Kind kind;
    const void* source;
    int64_t first;
    int head, size;  // The size is 0 past the last row.
  };

  FMHA_DEVICE int first_column() const {
    return (threadIdx.x & ((1 << params_.lane_bits) - 1)) * kChunkColumns;
  }
  FMHA_DEVICE int column_of(int chunk) const {
    return first_column() + chunk * kWarpSize * kChunkColumns;
  }

  FMHA_DEVICE Row row_at(int row) const {
    const auto of = [&](Kind kind, const void* source, int heads, int head, int size) {
      return Row{kind, source, (int64_t{index_} * heads + head) * size, head,
                 head < heads ? size : 0};
    };
    const int heads = problem_.key_heads, head = row - params_.query_rows;
    if (head < 0)
      return of(kQuery, step_.unrotated_query, problem_.query_heads, row, problem_.head_size);
    if (head < heads) return of(kKey, step_.keys.tokens, heads, head, problem_.head_size);
    return of(kValue, step_.values.tokens, heads, head - heads, problem_.value_size);
  }

  // The result is rounded to the query's type, as if the rotation were a step of its own.
  FMHA_DEVICE void rotate(const Row& row, int column, Chunk& values) const {
    const Rotary& rotary = step_.rotary;
    const int half = rotary.size / 2;
    const bool is_second = column >= half;
    const int first_angle = rotary.is_interleaved ? column / 2 : column - (is_second ? half : 0);
    const int64_t first = int64_t{angle_} * half + first_angle;
    Chunk others;
    if (rotary.is_interleaved) {
#pragma unroll
      for (int index = 0; index < kChunkColumns; ++index)
        others[index] = index % 2 ? values[index - 1] : -values[index + 1];
    } else {
      load(problem_.query_type, row.source, row.first + column + (is_second ? -half : half),
           others);
#pragma unroll
      for (float& other : others) other = is_second ? other : -other;
    }
#pragma unroll
    for (int four = 0; four < kChunkColumns; four += 4) {
      const int64_t own = first + (rotary.is_interleaved ? 0 : four);
      const auto cos = Vector<float, 4>::load(rotary.cos.of(element_) + own),
                 sin = Vector<float, 4>::load(rotary.sin.of(element_) + own);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const auto of = [&](const auto& table) {
          return rotary.is_interleaved ? table[(four + index) / 2] : table[index];
        };
        float& value = values[four + index];
        value = rounded(fmaf(value, of(cos), others[four + index] * of(sin)));
      }
    }
  }

  FMHA_DEVICE float rounded(float value) const {
    const DataType type = problem_.query_type;
    return type == DataType::kFloat32   ? value
           : type == DataType::kFloat16 ? float(Float16(value))
                                        : float(Bfloat16(value));
  }

  // Never zero, as in jax_fmha.quantize. A row that is not finite gets NaN: no byte would show it.
  FMHA_DEVICE float row_max(const Chunk (&chunks)[kLaneChunks]) const {
    float largest = 1e-30f;
#pragma unroll
    for (int index = 0; index < kLaneChunks * kChunkColumns; ++index) {
      const float size = fabsf(chunks[index / kChunkColumns][index % kChunkColumns]);
      largest = size < INFINITY ? fmaxf(largest, size) : INFINITY;
    }
    __syncwarp();
#pragma unroll 1
    for (int bit = 0; bit < params_.lane_bits; ++bit)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1 << bit));
    return largest < INFINITY ? largest : NAN;
  }

  static FMHA_DEVICE void store(DataType type, void* array, int64_t index, Chunk& values,
                                float scale) {
    if (!is_8_bit(type)) return store_rounded(type, array, index, values);
#pragma unroll
    for (float& value : values) value = divided(value, scale);
    static_cast<uint2*>(array)[index / kChunkColumns] = {pack_bytes(type, values),
                                                         pack_bytes(type, values + 4)};
  }

  const Params& params_;
  const ForwardProblem& problem_;
  const ServingStep& step_;
  const int index_, element_;
  int angle_;  // The row of the rotary tables.
  int page_, position_;
};

FMHA_DEVICE void prefetch_pages(const ForwardProblem& problem, const Prefetch& plan) {
#if __CUDA_ARCH__ >= 900
  const Pages& pages = problem.pages;
  if (threadIdx.x >= plan.cta_parts) return;
  const auto [ordinal, sequence] = plan.sequences.divmod(threadIdx.x * plan.ctas + blockIdx.x);
  const auto [skipped, part] = plan.page_parts.divmod(ordinal);
  const int keys = clamp(pages.lengths[sequence], 0, problem.keys);
  int entry = skipped;
  // Unless the entry depends on the length, the two loads are in flight together.
  if (plan.left < problem.keys || plan.spacing > 0) {
    const int first = pages.size.divmod(max(keys - plan.left, 0)).quotient;
    const int live = pages.size.divmod(keys).quotient - first;
    entry = first + max(skipped, static_cast<int>(skipped * plan.spacing * live));
  }
  const int page =
      pages.table[int64_t{sequence} * pages.table_width + min(entry, pages.table_width - 1)];
  if (int64_t{entry} * pages.size.value() >= keys || !is_below(page, pages.count)) return;
  const int first_row = part * plan.part_stride,
            rows = min(plan.part_rows, plan.page_end - first_row);
  const auto prefetch = [&](const void* pool, int size) {
    const int row_bytes = size * bytes_of(problem.key_type);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     static_cast<const char*>(pool) +
                     (int64_t{page} * pages.page_rows + first_row) * row_bytes),
                 "r"(rows * row_bytes));
  };
  prefetch(problem.key, problem.head_size);
  if (plan.has_value_pool) prefetch(problem.value, problem.value_size);
#endif
}

__global__ void __maxnreg__(64) attention_append(const __grid_constant__ Params params) {
  allow_next_kernel();
  if (params.counters && blockIdx.x == 0) {
    for (int index = threadIdx.x; index < params.num_counters; index += kThreads)
      params.counters[index] = 0;
  }
  if (blockIdx.x < params.prefetch.ctas) return prefetch_pages(params.problem, params.prefetch);
  if (!params.step.appends()) return;
  const auto [index, share] = params.shares.divmod(blockIdx.x - params.prefetch.ctas);
  Token token(params, index);
  const int first_row = share * params.cta_rows, own_row = threadIdx.x >> params.lane_bits;
  const bool is_padding = !token.locate();
#pragma unroll 1
  for (int row = first_row; row < min(first_row + params.cta_rows, params.rows);
       row += kThreads >> params.lane_bits) {
    is_padding ? token.clear_query(row + own_row) : token.write(row + own_row);
    __syncwarp();
  }
}

}  // namespace

KernelImage image() { return image_of(&attention_append, kThreads); }

}  // namespace fmha::append
