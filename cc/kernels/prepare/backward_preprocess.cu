// The backward preprocess kernel: writes each query row's lse and delta = dot(O, dO), and resets
// the dQ semaphores.
#include <cmath>

#include "arch/atomics.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/mbarrier.cuh"
#include "arch/vectors.cuh"
#include "kernels/common/score_mod/score_mod.cuh"
#include "kernels/common/tile/gemm_tf32.cuh"
#include "kernels/prepare/q_blocks.cuh"

namespace fmha::prepare {
namespace {

constexpr int kPreprocessThreads = QBlockParams::kPreprocessThreads;

// A lane's columns of the output, as the inputs' type holds them and what that lacks. `load` takes
// the inverse of the values' scale.
template <class Element, class Output>
struct OutColumns {
  Vector<Element, 8> high;
  Vector<Bfloat16, 8> low;

  FMHA_DEVICE void load(const ForwardProblem& problem, int64_t index, float) {
    high = high.load_once(static_cast<const Element*>(problem.out) + index);
    if (problem.out_low) low = low.load_once(static_cast<const Bfloat16*>(problem.out_low) + index);
  }
  FMHA_DEVICE uint4 high_part(float) const { return high.bits; }
  FMHA_DEVICE float low_part(int column, float) const { return low[column]; }
  static FMHA_DEVICE float unit(const ForwardProblem&) { return 1.f; }
};

template <class Element>
struct OutColumns<Element, float> {
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);

  Vector<float, 4> fours[kPerWord];
  float factor;

  FMHA_DEVICE void load(const ForwardProblem& problem, int64_t index, float inverse_scale) {
    const float* const first = static_cast<const float*>(problem.out) + index;
#pragma unroll
    for (int each = 0; each < kPerWord; ++each) fours[each] = fours[0].load_once(first + 4 * each);
    factor = inverse_scale;
  }
  FMHA_DEVICE uint4 high_part(float unit) const {
    return {word(0, unit), word(1, unit), word(2, unit), word(3, unit)};
  }
  FMHA_DEVICE float low_part(int column, float unit) const {
    return fmaf(Vector<Element, 4 * kPerWord>{high_part(unit)}[column], -unit, at(column));
  }

  // A high part counts in these, so that it can still be a key's value.
  static FMHA_DEVICE float unit(const ForwardProblem& problem) {
    return fmaxf(problem.options.dropout.factor, 1.f);
  }

 private:
  FMHA_DEVICE float at(int column) const { return fours[column / 4][column % 4] * factor; }
  FMHA_DEVICE uint32_t word(int index, float unit) const {
    const float first = __fdividef(at(kPerWord * index), unit);
    if constexpr (kPerWord == 1) {
      return round_to_tf32(first);
    } else {
      return pack<Element>(first, __fdividef(at(2 * index + 1), unit));
    }
  }
};

// dot(O, dO) of each quad's row. All lanes call this.
//
// Where one key has nearly all the probability, O's high part is that key's value, and the
// gradients are the tiny difference between this and its dP. So the tensor cores compute both, and
// round both alike.
template <class Element, class Output, int kInFlight>
FMHA_DEVICE float row_product(const BackwardProblem& problem, int64_t row, bool is_live,
                              float inverse_scale) {
  constexpr int kOwn = sizeof(uint4) / sizeof(Element), kStep = 4 * kOwn;  // Columns.
  const int size = problem.forward.value_size;
  const float unit = OutColumns<Element, Output>::unit(problem.forward);
  float products[4] = {};  // Of the warp's eight rows of O with its eight of dO.
  float rest = 0.f;
  for (int first = 0; first < size; first += kInFlight * kStep) {
    Vector<Element, kOwn> dout[kInFlight] = {};
    OutColumns<Element, Output> outs[kInFlight] = {};
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {  // All loads start before the first is used.
      const int column = first + index * kStep + quad_lane() * kOwn;
      if (!is_live || column >= size) continue;
      dout[index] = Vector<Element, kOwn>::load_once(static_cast<const Element*>(problem.dout) +
                                                     row * size + column);
      outs[index].load(problem.forward, row * size + column, inverse_scale);
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (first + index * kStep >= size) break;
      if constexpr (std::is_same_v<Element, Tf32>) round_to_tf32(dout[index].bits);
#pragma unroll
      for (int column = 0; column < kOwn; ++column) {
        rest = fmaf(dout[index][column], outs[index].low_part(column, unit), rest);
      }
      const uint4 high = outs[index].high_part(unit), dout_bits = dout[index].bits;
      uint32_t left[] = {high.x, high.y, high.z, high.w};
      uint32_t right[] = {dout_bits.x, dout_bits.y, dout_bits.z, dout_bits.w};
      quad_transpose(left), quad_transpose(right);
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t upper_rows[] = {left[word], 0, left[word + 1], 0};
        mma_m16n8k16<Element>(products, upper_rows, right[word], right[word + 1]);
      }
    }
  }
  const int own = lane_index() / 4;
  const float of_high = __shfl_sync(kAllLanes, own % 2 ? products[1] : products[0], own / 2, 4);
  return fmaf(of_high, unit, quad_sum(rest));
}

template <class Element>
FMHA_DEVICE bool is_query_finite(const ForwardProblem& problem, const QBlock& q_block, int token) {
  const int64_t row =
      (int64_t{q_block.batch} * problem.queries + token) * problem.query_steps.token +
      q_block.head + q_block.head / problem.group_heads * problem.query_gap;
  const int count = problem.head_size * sizeof(Element) / sizeof(uint4);
  const uint4* const chunks = static_cast<const uint4*>(problem.query) + row * count;
  uint32_t found = 0;
#pragma unroll 4
  for (int index = 0; index < count; ++index) found |= non_finite_bits<Element>(chunks[index]);
  return !found;
}

FMHA_DEVICE void clear_dq_accum(const BackwardScratch& scratch, int64_t q_block, int thread) {
  auto* const dq_accum = reinterpret_cast<float4*>(scratch.chunk(q_block, 0));
#pragma unroll 1
  for (int index = thread; index < scratch.chunks_per_q_block * kChunkElements / 4;
       index += kPreprocessThreads) {
    dq_accum[index] = {};
  }
}

// `any_row` is a barrier and a vote of the q_block's threads.
template <class Element, class Output, int kInFlight, class AnyRow>
FMHA_DEVICE void preprocess(const QBlockParams& params, const QBlock& q_block, uint32_t thread,
                            AnyRow any_row) {
  const BackwardProblem& problem = params.problem;
  const ForwardProblem& forward = problem.forward;
  const int row = thread / 4, token = q_block.first_token + row;
  HeadScales scales = {1.f, 1.f, 1.f};
  if constexpr (std::is_same_v<Output, float>) {
    const int key_head = q_block.head / forward.group_heads;
    if (forward.is_done(q_block.batch, key_head)) return;
    if (forward.head_scales) scales = forward.head_scales_of(q_block.batch, key_head);
  }
  if (problem.clears_dq_accum) clear_dq_accum(problem.scratch, q_block.index, thread);

  // A head that is left for the TF32 kernels adds nothing to gradients that it shares.
  const bool exists = token < problem.live_queries(q_block.batch);
  const bool is_live = exists && !scales.needs_tf32;
  const int64_t index = forward.row_index(q_block.batch, token, q_block.head);
  const float lse = is_live ? forward.lse[index] : -INFINITY;
  const float dlse = is_live && problem.dlse ? problem.dlse[index] * scales.dlse : 0.f;
  const float product =
      row_product<Element, Output, kInFlight>(problem, index, is_live, __frcp_rn(scales.out));
  const float delta = product - dlse;

  // A row that sees nothing has a P of zero, whatever its gradients hold. Its lse may be a sink's.
  const bool is_empty = lse == -INFINITY || !problem.may_see_a_key(q_block.batch, token);
  bool is_nan = false;
  if (problem.confines_nan() && !is_empty) {
    // A query that is not finite shows in its lse, but for a score mod that saturates, or a sink
    // with an output of zero.
    const bool may_hide = product == 0.f || (features_of(forward.options) & ScoreMod::kSaturating);
    is_nan = !isfinite(lse) || !isfinite(delta) ||
             (may_hide && !is_query_finite<Element>(forward, q_block, token));
  }
  const bool has_large_lse = any_row(!is_empty && fabsf(lse) > QBlockStats::kLargeLse);
  const bool has_rows_to_clear = problem.confines_nan() && any_row(exists && (is_nan || is_empty));
  const int number = opaque(q_block.index);
  QBlockStats& stats = problem.scratch.stats[number];
  if (quad_lane() == 0) {
    const float shift =
        has_large_lse ? lse : fmaf(lse, kLog2OfE, -problem.log_prob_gain * kLog2OfE);
    stats.shifts[stats_index(row)] = is_empty ? INFINITY : is_nan ? QBlockStats::kNanShift : shift;
    stats.deltas[stats_index(row)] = is_empty || is_nan ? 0.f : delta;
  }
  if (thread == 0) {
    const ScoreOptions& options = forward.options;
    const int head = q_block.batch * forward.query_heads + q_block.head;
    stats.seed = options.dropout.seeds ? options.dropout.seeds[head] : HeadSeed{};
    stats.slope = options.slopes ? options.slopes[head] : 0.f;
    stats.has_large_lse = has_large_lse, stats.has_rows_to_clear = has_rows_to_clear;
    // On Hopper, clearing takes the first ticket.
    problem.scratch.dq_semaphore[number] = problem.clears_dq_accum && !params.is_portable;
  }
}

template <class Element, class Output, int kInFlight>
__global__ void __launch_bounds__(kPreprocessThreads)
    backward_preprocess(const __grid_constant__ QBlockParams params) {
  allow_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.problem.scratch.tile_counter = 0;
  preprocess<Element, Output, kInFlight>(params, q_block_at(params, reversed_cta(gridDim.x)),
                                         threadIdx.x,
                                         [](bool vote) { return __syncthreads_or(vote); });
}

template <class Element>
__global__ void __launch_bounds__(QBlockParams::kOverlappedQBlocks* kPreprocessThreads)
    backward_preprocess_overlapped(const __grid_constant__ QBlockParams params) {
  constexpr int kAtOnce = QBlockParams::kOverlappedQBlocks;
  const PassOverlap& overlap = params.problem.overlap;
  const int team = warp_index() / (kPreprocessThreads / kWarpSize);
  const auto thread = [] { return opaque(threadIdx.x) % kPreprocessThreads; };
  const auto any_row = [&](bool vote) { return sync_threads_or(team, kPreprocessThreads, vote); };
  allow_next_kernel();
  int number = blockIdx.x * kAtOnce + team;
  for (int range = 0, end = overlap.range_q_blocks; number < params.q_blocks;
       ++range, end += overlap.range_q_blocks) {
    int done = 0;
#pragma unroll 1
    for (; number < end; number += gridDim.x * kAtOnce, ++done) {
      preprocess<Element, Element, 4>(params, q_block_at(params, number), thread(), any_row);
    }
    if (done == 0) continue;
    sync_threads(team, kPreprocessThreads);
    if (thread() == 0) semaphore_add(overlap.preprocessed + range, done);
  }
}

// Short rows take fewer registers, so that more of them load at once.
template <class Element>
KernelImage preprocess_image_for(DataType out_type, int value_size) {
  return image_of(out_type == DataType::kFloat32 ? &backward_preprocess<Element, float, 4>
                  : value_size <= 64             ? &backward_preprocess<Element, Element, 2>
                                                 : &backward_preprocess<Element, Element, 4>,
                  kPreprocessThreads);
}

}  // namespace

KernelImage preprocess_image(DataType input_type, DataType out_type, int value_size) {
  if (input_type == DataType::kFloat32)
    return image_of(&backward_preprocess<Tf32, float, 4>, kPreprocessThreads);
  return input_type == DataType::kFloat16 ? preprocess_image_for<Float16>(out_type, value_size)
                                          : preprocess_image_for<Bfloat16>(out_type, value_size);
}

KernelImage overlapped_preprocess_image(DataType input_type) {
  return image_of(input_type == DataType::kFloat16 ? &backward_preprocess_overlapped<Float16>
                                                   : &backward_preprocess_overlapped<Bfloat16>,
                  QBlockParams::kOverlappedQBlocks * kPreprocessThreads);
}

}  // namespace fmha::prepare
