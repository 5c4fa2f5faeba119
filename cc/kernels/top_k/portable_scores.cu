// Scores keys with mma.sync, for any mix of types and any number of heads. A warp holds a step of
// keys in registers, and streams the group's queries past them, eight heads at a time.
#include <math_constants.h>

#include "arch/cache_bytes.cuh"
#include "kernels/common/tile/gemm_sm80.cuh"
#include "kernels/top_k/group.cuh"

namespace fmha::top_k {
namespace {

constexpr int kWarps = 4, kFragments = kStepKeys / kWarpRows, kMmaHeads = 8;
// A dot product may take its terms in any order, so a lane loads eight that lie side by side. A
// quad's chunks are as deep as two MMAs.
constexpr int kChunkSize = 8, kChunks = TopKProblem::kMaxSize / (4 * kChunkSize);

// A lane's chunks of a row, or zeros for a negative one. Bytes fill half of each.
FMHA_DEVICE void load_row(uint4 (&chunks)[kChunks], const void* array, DataType type, int size,
                          int64_t row) {
#pragma unroll
  for (int index = 0; index < kChunks; ++index) {
    const int column = (4 * index + quad_lane()) * kChunkSize;
    const int64_t place = row * (size / kChunkSize) + column / kChunkSize;
    const bool is_read = row >= 0 && column < size;
    uint4& chunk = chunks[index] = {};
    if (is_read && !is_8_bit(type)) chunk = __ldg(static_cast<const uint4*>(array) + place);
    if (is_read && is_8_bit(type)) {
      const uint2 bytes = __ldg(static_cast<const uint2*>(array) + place);
      chunk.x = bytes.x, chunk.y = bytes.y;
    }
  }
}

template <class Element, int kRows>
FMHA_DEVICE void widen(uint4 (&rows)[kRows][kChunks], DataType type) {
  if (!is_8_bit(type)) return;
  with_byte_type(type, [&](auto tag) {
    const auto pair = [](uint32_t word, bool is_high) {
      return widen_bytes<Element, typename decltype(tag)::Type>(__byte_perm(word, 0, 0x3120),
                                                                is_high);
    };
#pragma unroll
    for (int index = 0; index < kRows * kChunks; ++index) {
      uint4& chunk = rows[index / kChunks][index % kChunks];
      chunk = {pair(chunk.x, false), pair(chunk.x, true), pair(chunk.y, false),
               pair(chunk.y, true)};
    }
  });
}

template <class Element>
class KeyStep {
 public:
  FMHA_DEVICE KeyStep(const TopKProblem& problem, const Run& run, int first_key) {
    const int64_t first_row = problem.first_pool_row(run.source);
#pragma unroll
    for (int index = 0; index < kKeys; ++index) {
      const int row = problem.pool_row_of(run.source, first_key + row_in_warp(index), run.keys);
      load_row(keys_[index], problem.key, problem.key_type, problem.size,
               row < 0 ? -1 : first_row + row);
      const float scale = row < 0              ? CUDART_NAN_F
                          : problem.key_scales ? problem.key_scales[first_row + row]
                                               : 1.f;
      signs_[index] = sign_of(scale);
      if (index == kLaneRows * kept_sum(index / 2 % 2) + kept_row())
        factors_[index / 2 % 2] = fabsf(scale);
    }
    widen<Element>(keys_, problem.key_type);
  }

  FMHA_DEVICE void score(const TopKProblem& problem, int row, uint32_t* target) const {
    float sums[kFragments][kLaneRows] = {};
#pragma unroll 1
    for (int head = 0; head < problem.heads; head += kMmaHeads)
      add_heads(sums, problem, int64_t{row} * problem.heads + head, problem.heads - head);
    float totals[2];
    sum_over_quad(sums, totals);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      target[kept_sum(index) * kWarpRows + row_in_warp(kept_row())] =
          rank_of(totals[index] * factors_[index]);
    }
  }

 private:
  static constexpr int kKeys = kFragments * kLaneRows;  // Of which a lane holds a part.

  // Up to eight of the `count` heads from `first` on.
  FMHA_DEVICE void add_heads(float (&sums)[kFragments][kLaneRows], const TopKProblem& problem,
                             int64_t first, int count) const {
    const int loaded = lane_index() / 4;
    uint4 query[1][kChunks];
    load_row(query[0], problem.query, problem.query_type, problem.size,
             loaded < count ? first + loaded : -1);
    const uint32_t signs = is_negated(problem, first + min(loaded, count - 1)) ? 0x80008000 : 0;
    float weights[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot)
      weights[slot] = weight_of(problem, first + min(2 * quad_lane() + slot, count - 1));
    widen<Element>(query, problem.query_type);

    float products[kFragments][4] = {};
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      if (index > 0 && 4 * index * kChunkSize >= problem.size) break;
      const uint4 right = query[0][index];
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const uint4 upper = keys_[2 * fragment][index], lower = keys_[2 * fragment + 1][index];
        const uint32_t left[] = {upper.x, lower.x, upper.y, lower.y,
                                 upper.z, lower.z, upper.w, lower.w};
        mma_m16n8k16<Element>(products[fragment], left, right.x ^ signs, right.y ^ signs);
        mma_m16n8k16<Element>(products[fragment], left + 4, right.z ^ signs, right.w ^ signs);
      }
    }
#pragma unroll
    for (int index = 0; index < 2 * kKeys; ++index) {
      float& sum = sums[index / 4][index / 2 % 2];
      // A padded head's product with an infinite key is NaN.
      if (2 * quad_lane() + index % 2 < count)
        sum =
            fmaf(weights[index % 2], relu(signs_[index / 2] * products[index / 4][index % 4]), sum);
    }
  }

  uint4 keys_[kKeys][kChunks];
  float signs_[kKeys], factors_[2] = {};  // Of the keys' scales. The latter are for `kept_sum`.
};

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, kPortableCtasPerSm)
    top_k_portable_scores(const __grid_constant__ Params params) {
  __shared__ Group group;
  group.find_rows(params);
  __syncthreads();
  group.for_each_run(params.chunk, [&](const Run& run) {
#pragma unroll 1
    for (int step = run.steps.begin + warp_index(); step < run.steps.end; step += kWarps) {
      const KeyStep<Element> keys(params.problem, run, step * kStepKeys);
#pragma unroll 1
      for (int index = run.rows.begin; index < run.rows.end; ++index) {
        const int row = Group::first_row(params.chunk) + index;
        if (group.needs_scores(index))
          keys.score(params.problem, row, scores_of(params, row) + step * kStepKeys);
      }
    }
  });
}

}  // namespace

KernelImage portable_scores_image(DataType type) {
  return image_of(type == DataType::kFloat16 ? &top_k_portable_scores<Float16>
                                             : &top_k_portable_scores<Bfloat16>,
                  kWarps * kWarpSize);
}

}  // namespace fmha::top_k
