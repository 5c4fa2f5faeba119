// Scores keys on Hopper. Keys are the rows of each WGMMA, and tokens times heads are its columns,
// so the sum over heads stays within a quad. The consumer warpgroups hold different tokens, and all
// read the same stages of keys. In decoding they hold the same ones, and take the stages in turn.
#include <math_constants.h>

#include "arch/gather.cuh"
#include "arch/mbarrier.cuh"
#include "arch/wgmma.cuh"
#include "kernels/top_k/group.cuh"

namespace fmha::top_k {
namespace {

constexpr int kConsumerWarps = kHopperWarpgroups * kWarpgroupWarps, kProducerWarps = 4;
constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
constexpr int kBands = 4, kBandColumns = kHopperColumns / kBands;  // A token has whole bands.

template <class Element>
struct SharedStorage {
  static constexpr int kBytes = std::is_same_v<Element, E4m3> ? 1 : 2;
  static constexpr int kColumns = TopKProblem::kMaxSize * kBytes / 2;
  static constexpr int kStages = 16 / kBytes;
  static_assert(kStages % kProducerWarps == 0, "A barrier's phases need one producer.");

  SmemTile<kHopperColumns, kColumns> queries[kHopperWarpgroups];
  SmemTile<kStepKeys, kColumns> keys[kStages];
  float scales[kStages][kStepKeys];
  Pipeline<kStages> pipeline;
  Group group;
};

// The producer warps take the stages in turn.
template <class Shared>
FMHA_DEVICE void produce(const Params& params, Shared& shared, int warp) {
  const TopKProblem& problem = params.problem;
  const int row_bytes = problem.size * Shared::kBytes;
  uint32_t count = 0;  // Of the stages before the run.
  shared.group.for_each_run(params.chunk, [&](const Run& run) {
    const int64_t first_row = problem.first_pool_row(run.source);
    const char* const pool = static_cast<const char*>(problem.key) + first_row * row_bytes;
    const int steps = run.steps.end - run.steps.begin;
#pragma unroll 1
    for (int step = (warp - count) % kProducerWarps; step < steps; step += kProducerWarps) {
      int rows[kStepKeys / kWarpSize];
#pragma unroll
      for (int index = 0; index < kStepKeys / kWarpSize; ++index) {
        const int key = (run.steps.begin + step) * kStepKeys + gathered_row(index);
        rows[index] = problem.pool_row_of(run.source, key, run.keys);
      }
      const PipelineState<Shared::kStages> at(count + step);
      Barrier& full = shared.pipeline.acquire(at);
      gather_rows(shared.keys[at.stage()], pool, row_bytes / 2, 0, rows);
#pragma unroll
      for (int index = 0; index < kStepKeys / kWarpSize; ++index) {
        float& scale = shared.scales[at.stage()][gathered_row(index)];
        if (problem.key_scales && rows[index] >= 0) {
          cp_async_float(scale, problem.key_scales + first_row + rows[index], true);
        } else {
          scale = rows[index] >= 0 ? 1.f : CUDART_NAN_F;
        }
      }
      arrive_after_gathers(full);
      __syncwarp();
      if (lane_index() == 0) full.arrive();  // For the scales that were stored.
    }
    count += steps;
  });
  wait_for_gathers();
}

template <class Element>
class Consumer {
 public:
  using Shared = SharedStorage<Element>;

  FMHA_DEVICE Consumer(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / kWarpgroupWarps),
        first_key_(warp % kWarpgroupWarps * kWarpRows + row_in_warp(0)),
        head_bits_(padded_head_bits(params.problem.heads)),
        takes_turns_(params.chunk.group_rows << head_bits_ == kHopperColumns) {}

  FMHA_DEVICE void run() {
    load_queries();
    PipelineState<Shared::kStages> at;
    shared_.group.for_each_run(params_.chunk, [&](const Run& run) {
      // A lane ends up with two bands, and stores those with which a token starts.
      uint32_t* targets[2];
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const int column = kept_sum(index) * kBandColumns, row = row_of(column);
        const bool stores =
            head_of(column) == 0 && run.rows.contains(row) && shared_.group.needs_scores(row);
        uint32_t* const scores = scores_of(params_, Group::first_row(params_.chunk) + row);
        targets[index] = stores ? scores + first_key_ + kWarpRows / 2 * kept_row() : nullptr;
      }
      const bool has_rows = any_lane(targets[0] || targets[1]);
#pragma unroll 1
      for (int step = run.steps.begin; step < run.steps.end; ++step, at.advance()) {
        shared_.pipeline.wait(at);
        if (has_rows && (!takes_turns_ || step % kHopperWarpgroups == warpgroup_)) {
          score(at.stage(), step * kStepKeys, targets);
        } else {
          release(at.stage());
        }
      }
    });
  }

 private:
  // In the group.
  FMHA_DEVICE int row_of(int column) const {
    return ((takes_turns_ ? 0 : warpgroup_ * kHopperColumns) + column) >> head_bits_;
  }

  FMHA_DEVICE int head_of(int column) const { return column & ((1 << head_bits_) - 1); }

  // A column's place among all rows and heads, or -1 for padding.
  FMHA_DEVICE int64_t query_of(int column) const {
    const int row = Group::first_row(params_.chunk) + row_of(column), head = head_of(column);
    const int heads = params_.problem.heads;
    return row < params_.chunk.rows.end && head < heads ? int64_t{row} * heads + head : -1;
  }

  FMHA_DEVICE void load_queries() {
    const TopKProblem& problem = params_.problem;
    constexpr uint32_t kSigns = Shared::kBytes == 1 ? 0x80808080 : 0x80008000;
    constexpr int kCopies = kHopperColumns / kRowsCopiedAtOnce;
    auto& tile = shared_.queries[warpgroup_];
    const uint32_t thread = threadIdx.x % kWarpgroupThreads;
    const auto for_each_chunk = [&](int index, auto visit) {
#pragma unroll
      for (int column = 0; column < Shared::kColumns; column += SwizzleAtom::kColumns) {
        const int own = column + thread % 8 * 8;
        visit(tile.chunk_at(copied_row(index, thread), own), 2 * own);
      }
    };

    const int row_bytes = problem.size * Shared::kBytes;
    uint32_t negated = 0;
#pragma unroll
    for (int index = 0; index < kCopies; ++index) {
      const int64_t query = query_of(copied_row(index, thread));
      const char* const source = static_cast<const char*>(problem.query) + query * row_bytes;
      for_each_chunk(index, [&](uint4& chunk, int byte) {
        cp_async(&chunk, source + byte, query >= 0 && byte < row_bytes);
      });
      negated |= is_negated(problem, max<int64_t>(query, 0)) << index;
    }
    float of_bands[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int64_t query = query_of(band * kBandColumns + lane_index());
      const float weight = weight_of(problem, max<int64_t>(query, 0));  // No branch between loads.
      of_bands[band] = query >= 0 ? weight : 0.f;
    }
#pragma unroll
    for (int slot = 0; slot < kHopperColumns / 4; ++slot) {
      const int column = slot / 2 * 8 + slot % 2;
      weights_[slot] = __shfl_sync(kAllLanes, of_bands[column / kBandColumns],
                                   column % kBandColumns + 2 * quad_lane());
    }
    wait_for_gathers();
#pragma unroll 1
    for (; negated; negated &= negated - 1) {
      for_each_chunk(__ffs(negated) - 1, [&](uint4& chunk, int) {
        chunk = {chunk.x ^ kSigns, chunk.y ^ kSigns, chunk.z ^ kSigns, chunk.w ^ kSigns};
      });
    }
    fence_proxy_async();
    __syncwarp();
    sync_threads(1 + warpgroup_, kWarpgroupThreads);
  }

  FMHA_DEVICE void release(int stage) {
    __syncwarp();
    shared_.pipeline.release(stage);
  }

  // `twice_relu(slot, row, product)` gives what is weighted.
  template <class TwiceRelu>
  FMHA_DEVICE void sum_over_heads(const float (&products)[kHopperColumns / 2], float (&totals)[2],
                                  TwiceRelu twice_relu) const {
    float sums[kBands][kLaneRows] = {};
#pragma unroll
    for (int index = 0; index < kHopperColumns / 2; ++index) {
      const int row = index / 2 % 2, slot = index / 4 * 2 + index % 2;
      float& sum = sums[2 * index / kBandColumns][row];
      sum = fmaf(weights_[slot], twice_relu(slot, row, products[index]), sum);
    }
    sum_over_quad(sums, totals);
  }

  FMHA_DEVICE void score(int stage, int start, uint32_t* const (&targets)[2]) {
    float products[kHopperColumns / 2];
    const float* const scales = shared_.scales[stage] + first_key_;
    const float both[] = {scales[0], scales[kWarpRows / 2]};
    wgmma::gemm_ss<Element>(products, wgmma::k_major(shared_.keys, stage),
                            wgmma::k_major(shared_.queries, warpgroup_));
    const float signs[] = {sign_of(both[0]), sign_of(both[1])}, factor = fabsf(of_kept_row(both));
    wgmma::wait<0>(products);
    release(stage);

    // Two FMAs for each product, at the FMA pipe's rate. They make NaN of an infinite one, which
    // e4m3 cannot give.
    const int heads = params_.problem.heads;
    float totals[2];
    sum_over_heads(products, totals, [&](int, int row, float product) {
      return fmaf(signs[row], product, fabsf(product));
    });
    if (Shared::kBytes == 2 && any_lane(isnan(totals[0] + totals[1]))) {
      const int column = 2 * (opaque(threadIdx.x) % 4);
      sum_over_heads(products, totals, [&](int slot, int row, float product) {
        const bool is_padding = head_of(column + slot / 2 * 8 + slot % 2) >= heads;
        return is_padding ? 0.f : 2 * relu(signs[row] * product);
      });
    }
    if (heads > kBandColumns) {
      totals[0] += totals[1];
      if (heads > 2 * kBandColumns) totals[0] = sum_of_pairs(totals[0]);
    } else if (targets[1]) {
      targets[1][start] = rank_of(totals[1] * factor);
    }
    if (targets[0]) targets[0][start] = rank_of(totals[0] * factor);
  }

  const Params& params_;
  Shared& shared_;
  const int warpgroup_, first_key_, head_bits_;  // The key is the lane's, in a step.
  const bool takes_turns_;
  float weights_[kHopperColumns / 4];
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    top_k_hopper_scores(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Element>*>(shared_bytes);
  shared.group.find_rows(params);
  if (threadIdx.x == kWarpSize) shared.pipeline.initialize(kConsumerWarps, kWarpSize + 1);
  __syncthreads();
  bool has_steps = false;
  shared.group.for_each_run(params.chunk, [&](const Run&) { has_steps = true; });
  if (!has_steps) return;
  if (const int warp = warp_index(); warp < kConsumerWarps) {
    Consumer<Element>(params, shared, warp).run();
  } else {
    produce(params, shared, warp - kConsumerWarps);
  }
}

template <class Element>
KernelImage image() {
  static_assert(sizeof(SharedStorage<Element>) <= 227 * 1024);
  static_assert(kHopperWarpgroups * kBands <= TopKChunk::kMaxGroupRows);
  return image_of(&top_k_hopper_scores<Element>, kThreads, sizeof(SharedStorage<Element>));
}

}  // namespace

KernelImage hopper_scores_image(DataType type) {
  return type == DataType::kE4m3      ? image<E4m3>()
         : type == DataType::kFloat16 ? image<Float16>()
                                      : image<Bfloat16>();
}

}  // namespace fmha::top_k
