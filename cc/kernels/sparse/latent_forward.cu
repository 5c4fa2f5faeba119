// The forward pass over lists of wide latents, on Hopper.
//
// It is persistent, and a tile is 64 heads of one token. The consumers work as those of dense MLA
// do (sm90/forward/consumer_wide.cuh): the leader computes P and hands it to the follower, whose PV
// runs under the next softmax. A latent comes in two parts, each with a ring of its own:
//
//   columns       | 0 .. 319               | 320 .. 575
//   Q is in       | the leader's registers | shared memory
//   PV is done by | the follower           | the leader, up to column 511
//   gathered by   | producer warps 0, 1    | producer warps 2, 3
#include <cutlass/arch/reg_reconfig.h>

#include "arch/dependent_launch.cuh"
#include "arch/wgmma.cuh"
#include "core/fragment_layout.h"
#include "kernels/common/tile/forward/q_in_regs.cuh"
#include "kernels/sparse/epilogue.cuh"
#include "kernels/sparse/latent_producer.cuh"

namespace fmha::sparse {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kMaxGemmWidth = 192;

// Holds the follower's PV back until the next QK is nearly done. An 8-bit cache has too few stages
// for that.
template <LatentPass kPass>
struct FollowersTurn {
  static constexpr bool kIsOn = kPass != LatentPass::k8BitCache;
  static constexpr int kBarrier = 1, kBoth = 2 * kWarpgroupThreads;

  static FMHA_DEVICE void give() {
    if (kIsOn) cutlass::arch::NamedBarrier::arrive(kBoth, kBarrier);
  }
  static FMHA_DEVICE void wait() {
    if (kIsOn) cutlass::arch::NamedBarrier::sync(kBoth, kBarrier);
  }
};

FMHA_DEVICE int first_row_of_warp() { return opaque(threadIdx.x) / kWarpSize % 4 * kWarpRows; }

template <class Element, LatentPass kPass>
FMHA_DEVICE void follow(const ForwardParams& params, LatentStorage<Element, kPass>& shared,
                        int warp) {
  PipelineState<LatentStorage<Element, kPass>::kFrontStages> state;
  PipelineState<1> handover_state;
  for (int index = blockIdx.x; index < params.scheduler.count(); index += gridDim.x) {
    const Range keys = keys_of(params, params.scheduler.tile_at(index));
    int left = __shfl_sync(kAllLanes, keys.end - keys.begin, 0);
    Fragment<kFrontColumns> out;
    state.advance();  // Q's buffer.
#pragma unroll 1
    for (bool is_first = true; is_first || left > 0; is_first = false, left -= kLatentKeys) {
      PackedFragment<Element, kLatentKeys> probs;
      float rescale[kLaneRows];
      shared.handover.receive(handover_state, warp * kWarpRows, rescale, probs);
      if (any_lane(rescale[0] != 1.f || rescale[1] != 1.f)) out.scale_rows(rescale);
      shared.front_pipeline.wait(state);
      FollowersTurn<kPass>::wait();
      wgmma::gemm_rs<Element, kMaxGemmWidth>(
          out.values, probs.words, wgmma::mn_major(shared.fronts, state.stage()), !is_first);
      wgmma::wait<0>(out.values, probs.words);
      shared.front_pipeline.release(state);
      state.advance();
    }
    const RowSummary summary = shared.handover.receive(handover_state);
    store_output<Element, kPass == LatentPass::kTraining>(params.problem,
                                                          params.scheduler.tile_at(opaque(index)),
                                                          summary, out, first_row_of_warp(), 0);
  }
}

template <class Element, LatentPass kPass>
class Leader {
 public:
  FMHA_DEVICE Leader(const ForwardParams& params, LatentStorage<Element, kPass>& shared, int warp)
      : params_(params), shared_(shared), first_row_(warp * kWarpRows) {}

  FMHA_DEVICE void run() {
    for (int index = blockIdx.x; index < params_.scheduler.count(); index += gridDim.x)
      run_tile(index);
  }

 private:
  using Probs = PackedFragment<Element, kLatentKeys>;
  using Scores = Fragment<kLatentKeys>;
  static constexpr bool kIsPrecise = kPass == LatentPass::kTraining;

  FMHA_DEVICE void run_tile(int index) {
    const SparseTile tile = params_.scheduler.tile_at(index);
    const Range keys = keys_of(params_, tile);
    left_ = __shfl_sync(kAllLanes, keys.end - keys.begin, 0);
    const Logits logits = Logits::of(params_.problem, tile.element, tile.key_head);
    if (lane_index() == 0) own_logits() = logits;
    is_plain_ = any_lane(logits.keeps_scores() && !has_scales_by_row());
    softmax_.set_scale(logits.factor()), softmax_.reset(true), softmax_.clear();
    load_query();

    Scores scores;
    Probs probs;
    bool is_first = true;
    start_qk(scores);
    finish_qk(scores, is_first);
#pragma unroll 1
    while (true) {
      const RowFactors rescale = compute_probs(is_first, scores, probs);
      shared_.handover.send(handover_state_, first_row_, rescale.of_row, probs);
      // With a GEMM in flight at a branch, ptxas would serialise them all.
      if (left_ <= kLatentKeys) break;
      left_ -= kLatentKeys;
      issue_pv(probs, is_first);
      start_qk(scores);
      finish_pv<1>(probs);
      finish_qk(scores, is_first = false);
    }
    issue_pv(probs, is_first);
    shared_.handover.acquire(handover_state_);
    FollowersTurn<kPass>::give();
    finish_pv<0>(probs);
    query_state_.advance();
    store(params_.scheduler.tile_at(opaque(index)), softmax_.summarize(own_logits().factor()));
  }

  FMHA_DEVICE Logits& own_logits() const { return shared_.logits[first_row_ / kWarpRows]; }

  FMHA_DEVICE void load_query() {
    shared_.front_pipeline.wait(front_state_);
    load_q_to_regs(query_, shared_.fronts[front_state_.stage()]);
    wgmma::fence_operands(query_);
    __syncwarp();
    shared_.front_pipeline.release(front_state_);
    front_state_.advance();
    shared_.query_pipeline.wait(query_state_);
    __syncwarp();
  }

  // The columns go in rising order, as in the backward pass, which must find the same scores.
  FMHA_DEVICE void start_qk(Scores& scores) {
    shared_.front_pipeline.wait(front_state_);
    // Or each step's descriptors would hold registers through the whole loop.
    const auto front = wgmma::k_major(shared_.fronts, front_state_.stage() + opaque(0));
    wgmma::fence_operands(scores.values);
    wgmma::gemm_rs_then_ss<Element>(scores.values, query_, front, front);
    front_state_.advance();
  }

  FMHA_DEVICE void finish_qk(Scores& scores, bool is_first) {
    shared_.back_pipeline.wait(back_state_);
    const int zero = opaque(0);
    wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(&shared_.query, zero),
                            wgmma::k_major(shared_.backs, back_state_.stage() + zero), true);
    shared_.handover.acquire(handover_state_);
    if (!is_first) FollowersTurn<kPass>::give();
    wgmma::wait<0>(scores.values);
    if (left_ <= kLatentKeys) shared_.query_pipeline.release(query_state_);
    __syncwarp();
  }

  FMHA_DEVICE void issue_pv(Probs& probs, bool is_first) {
    wgmma::gemm_rs<Element, kMaxGemmWidth>(
        out_.values, probs.words, wgmma::mn_major(shared_.backs, back_state_.stage()), !is_first);
  }

  template <int kRunning>
  FMHA_DEVICE void finish_pv(Probs& probs) {
    wgmma::wait<kRunning>(out_.values, probs.words);
    shared_.back_pipeline.release(back_state_);
    back_state_.advance();
  }

  FMHA_DEVICE bool has_scales_by_row() const {
    return kPass == LatentPass::k8BitCache && params_.problem.attention.key_scales.is_by_row;
  }

  FMHA_DEVICE void scale_columns(Scores& scores) const {
    const float* const scales = shared_.scales[back_state_.stage()] + 2 * quad_lane();
#pragma unroll
    for (int slot = 0; slot < Scores::kSlots; slot += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(scales + 4 * slot);
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row)
        scores.at(row, slot) *= pair.x, scores.at(row, slot + 1) *= pair.y;
    }
  }

  // Returns the factors by which it has rescaled O.
  FMHA_DEVICE RowFactors compute_probs(bool is_first, Scores& scores, Probs& probs) {
    RowFactors rescale;
    if (is_plain_ && !is_first && left_ >= kLatentKeys && softmax_.try_stale_max(scores, probs))
      return rescale;
    if (has_scales_by_row()) scale_columns(scores);
    Logits(own_logits()).reduce(scores);
    if (left_ < kLatentKeys) {
      const int slots = slots_before(left_, quad_lane());
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        if (slot >= slots) scores.at(0, slot) = scores.at(1, slot) = -INFINITY;
      }
    }
    softmax_.update(scores, rescale);
    if (has_scales_by_row()) scale_columns(scores);
    probs.round_from(scores);
    softmax_.add_rounded(probs);
    if (any_lane(rescale.of_row[0] != 1.f || rescale.of_row[1] != 1.f))
      out_.scale_rows(rescale.of_row);
    return rescale;
  }

  FMHA_DEVICE void store(const SparseTile& tile, RowSummary summary) {
    const ResolvedLists::Header header = params_.resolved.headers[tile.list];
    finish_row(params_.problem, tile, first_row_ + row_in_warp(kept_row()), header.has_sequence,
               header.has_bad_page, summary, true);
    __syncwarp();
    shared_.handover.send(handover_state_, summary);
    store_output<Element, kIsPrecise>(params_.problem, tile, summary, out_, first_row_of_warp(),
                                      kFrontColumns);
  }

  const ForwardParams& params_;
  LatentStorage<Element, kPass>& shared_;
  const int first_row_;
  bool is_plain_;
  int left_;  // The keys from the current block on.
  PipelineState<1> query_state_, handover_state_;
  PipelineState<LatentStorage<Element, kPass>::kFrontStages> front_state_;
  PipelineState<LatentStorage<Element, kPass>::kBackStages> back_state_;
  OnlineSoftmax<Element, false, kIsPrecise ? RoundedSums::kByLanes : RoundedSums::kNone> softmax_;
  uint32_t query_[kFrontColumns / 4];
  Fragment<kLatentValueColumns - kFrontColumns> out_;
};

template <class Element, LatentPass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    latent_forward(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<LatentStorage<Element, kPass>*>(shared_bytes);
  if (threadIdx.x == 0) shared.initialize();
  allow_next_kernel(), wait_for_prior_kernel();
  __syncthreads();

  constexpr int kProducerRegisters = 40;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp < 2) {
      LatentProducer<Element, kPass, true>(params, shared, warp).run();
    } else {
      LatentProducer<Element, kPass, false>(params, shared, warp).run();
    }
  } else if (warp < 2 * kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_alloc<256>();
    Leader<Element, kPass>(params, shared, warp % kWarpgroupWarps).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<248 - kProducerRegisters>();
    follow<Element, kPass>(params, shared, warp % kWarpgroupWarps);
  }
}

template <LatentPass kPass>
KernelImage image_for(DataType type) {
  static_assert(sizeof(LatentStorage<Float16, kPass>) <= 227 * 1024);
  return image_of(
      type == DataType::kFloat16 ? latent_forward<Float16, kPass> : latent_forward<Bfloat16, kPass>,
      kThreads, sizeof(LatentStorage<Float16, kPass>));
}

}  // namespace

KernelImage latent_forward_image(DataType type, LatentPass pass) {
  return pass == LatentPass::kInference  ? image_for<LatentPass::kInference>(type)
         : pass == LatentPass::kTraining ? image_for<LatentPass::kTraining>(type)
                                         : image_for<LatentPass::k8BitCache>(type);
}

}  // namespace fmha::sparse
