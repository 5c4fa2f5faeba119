// The GEMMs and hand-overs of one backward step, for one consumer warpgroup and 64 keys.
//
// S is computed transposed, with keys as rows. P and dS are then already the A operands, in
// registers, that the dV and dK GEMMs need.
#pragma once

#include "arch/ldmatrix.cuh"
#include "arch/wgmma.cuh"
#include "kernels/common/tile/stash.cuh"
#include "kernels/sm90/backward/config.cuh"

namespace fmha::sm90_backward {

template <class Config>
class Step {
 public:
  using Element = typename Config::Element;
  using StepScores = Fragment<Config::kBlockM>;
  using PackedScores = PackedFragment<Element, Config::kBlockM>;
  using Chunk = Fragment<kChunkSide>;
  using ValuesInRegs = uint32_t[max(Config::kVColumnsInRegs / 4, 1)];

  // `first_key` is the warpgroup's within the tile, and `warp` counts within the warpgroup.
  FMHA_DEVICE Step(SharedStorage<Config>& shared, int first_key, int warp)
      : shared_(shared), first_key_(first_key), warp_(warp) {}

  FMHA_DEVICE void advance() {
    state_.advance();
    if constexpr (kHasQueryState) query_state_.advance();
  }

  // Within the tile.
  FMHA_DEVICE int first_key_of_warp() const { return first_key_ + warp_ * kWarpRows; }

  FMHA_DEVICE int query_stage() const { return query_state().stage(); }
  FMHA_DEVICE void wait_for_queries() { shared_.query_pipeline.wait(query_state()); }
  FMHA_DEVICE void wait_for_dout() { shared_.dout_pipeline.wait(dout_state()); }

  // Q and dO together, if they have as many buffers.

  FMHA_DEVICE void wait_for_operands() { wait_for_operands_at(query_state()); }

  FMHA_DEVICE void wait_for_next_operands() {
    auto next = query_state();
    next.advance();
    wait_for_operands_at(next);
  }

  FMHA_DEVICE void release_operands(int stage) {
    shared_.query_pipeline.release(stage), shared_.dout_pipeline.release(stage);
  }

  // The first columns of the warp's values, as the A operand of dP.
  FMHA_DEVICE void move_values_to_regs(ValuesInRegs& words) const {
    const int lane = opaque(threadIdx.x) % kWarpSize;
#pragma unroll
    for (int group = 0; group < Config::kVColumnsInRegs / 16; ++group) {
      uint4& chunk =
          shared_.values.chunk_at(first_key_of_warp() + lane % 16, group * 16 + lane / 16 * 8);
      uint32_t* const own = words + 4 * group;
      cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<cute::uint128_t&>(chunk), own[0], own[1],
                                    own[2], own[3]);
    }
  }

  // GEMMs. Each issues one commit group. The `ready` ones do not wait for their operands.

  FMHA_DEVICE void issue_ready_qk(StepScores& scores) {
    wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(&shared_.keys, 0, 0, first_key_),
                            wgmma::k_major(shared_.queries, query_stage()));
  }

  FMHA_DEVICE void issue_qk(StepScores& scores) { wait_for_queries(), issue_ready_qk(scores); }

  FMHA_DEVICE void issue_ready_dp(StepScores& gradients, ValuesInRegs& held) {
    if constexpr (Config::kVColumnsInRegs > 0) {
      wgmma::gemm_rs_then_ss<Element>(gradients.values, held, own_values(), dout());
    } else {
      wgmma::gemm_ss<Element>(gradients.values, own_values(), dout());
    }
  }

  FMHA_DEVICE void issue_dp(StepScores& gradients) {
    wait_for_dout();
    wgmma::gemm_ss<Element>(gradients.values, own_values(), dout());
  }

  FMHA_DEVICE void issue_dv(Fragment<Config::kValueSize>& acc, PackedScores& probs) {
    wgmma::gemm_rs<Element>(acc.values, probs.words,
                            wgmma::mn_major(shared_.dout, dout_state().stage()));
  }

  FMHA_DEVICE void issue_dk(Fragment<Config::kHeadSize>& acc, PackedScores& gradients) {
    wgmma::gemm_rs<Element>(acc.values, gradients.words,
                            wgmma::mn_major(shared_.queries, query_stage()));
  }

  FMHA_DEVICE void wait_for_ds() { shared_.ds_pipeline.wait(DsState(dq_state_)); }

  FMHA_DEVICE void issue_dq(Chunk& acc, int chunk) {
    const int q_block = chunk % Config::kQBlocks, atom = chunk / Config::kQBlocks;
    wgmma::gemm_ss<Element>(acc.values,
                            wgmma::mn_major(shared_.ds, DsState(dq_state_).stage(), q_block),
                            wgmma::mn_major(&shared_.keys, 0, atom));
  }

  FMHA_DEVICE void release_queries() { shared_.query_pipeline.release(query_state()); }
  FMHA_DEVICE void release_dout() { shared_.dout_pipeline.release(dout_state()); }

  // Once the warpgroup's share of a step's dQ is staged.
  FMHA_DEVICE void finish_chunks() {
    shared_.ds_pipeline.release(DsState(dq_state_));
    dq_state_.advance();
  }

  // `finish_chunks` for the ping-pong, whose turns release dS.
  FMHA_DEVICE void move_dq_step(int steps) {
    dq_state_ = PipelineState<2>(dq_state_.count() + steps);
  }

  // Hand-overs through shared memory.

  FMHA_DEVICE const QBlockStats* stats() const { return shared_.stats[query_stage()]; }
  FMHA_DEVICE ListedBlock listed_block() const { return shared_.listed_blocks[query_stage()]; }
  FMHA_DEVICE void wait_for_ds_buffer() { shared_.ds_pipeline.acquire(DsState(state_)); }
  FMHA_DEVICE auto& ds_buffer() { return shared_.ds[DsState(state_).stage()]; }

  // One buffer is enough: the giver's step cannot end before the taker has used these.
  FMHA_DEVICE void give_probs(const StepScores& probs) {
    stash<kProbQuads>(probs, strided(shared_.probs));
    arrive_as_warp(shared_.probs_given);
  }

  FMHA_DEVICE void take_probs(StepScores& probs) {
    shared_.probs_given.wait(state_.stage());
    unstash<kProbQuads>(probs, strided(shared_.probs));
  }

  // What registers cannot hold of P, if anything, waits where `chunk` will next be staged.
  FMHA_DEVICE void stash_probs(const StepScores& probs, int chunk) {
    if constexpr (kStashedQuads > 0) wait_for_chunk_buffer(chunk);
    stash<kStashedQuads>(probs, chunk_buffer(chunk));
  }

  FMHA_DEVICE void unstash_probs(StepScores& probs, int chunk) {
    unstash<kStashedQuads>(probs, chunk_buffer(chunk));
  }

  FMHA_DEVICE void share_ds(PackedScores& gradients) {
    Barrier& full = shared_.ds_pipeline.acquire(DsState(state_));
    write_ds(gradients);
    arrive_as_warp(full);
  }

  FMHA_DEVICE void write_ds(PackedScores& gradients) {
    auto& target = ds_buffer();
    const int row = first_key_of_warp() + opaque(threadIdx.x) % 16;
#pragma unroll
    for (int group = 0; group < Config::kBlockM / 16; ++group) {
      const uint32_t* words = gradients.words + 4 * group;
      uint4& chunk = target.chunk_at(row, group * 16 + lane_index() / 16 * 8);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    reinterpret_cast<cute::uint128_t&>(chunk));
    }
    fence_proxy_async();
  }

  FMHA_DEVICE void stage_dq(Chunk& acc, int chunk) {
    wait_for_chunk_buffer(chunk);
    write_chunk(acc, chunk);
    hand_over_chunk(chunk, true);
  }

  // The three parts of `stage_dq`.

  FMHA_DEVICE void wait_for_chunk_buffer(int chunk) {
    const uint32_t count = dq_state_.count();
    uint32_t use = count / Config::kDqStages;
    if constexpr (Config::kChunkBuffers < Config::kChunks) {
      const int uses_per_step = ceil_div(Config::kChunks - Config::buffer_of(chunk), kConsumerWGs);
      use = use * uses_per_step + chunk / kConsumerWGs;
    }
    shared_.chunk_free[count % Config::kDqStages][Config::buffer_of(chunk)].wait(use % 2 ^ 1);
  }

  FMHA_DEVICE void write_chunk(Chunk& acc, int chunk) {
    stash<kChunkSide / 8>(acc, chunk_buffer(chunk));
  }

  FMHA_DEVICE void hand_over_chunk(int chunk, bool exists) {
    arrive_as_warp(shared_.chunk_staged[dq_state_.count() % kWriters][chunk], exists);
  }

 private:
  using DsState = PipelineState<Config::kDsStages>;

  static constexpr bool kHasQueryState = Config::kQueryStages != 2;  // Or else `state_` serves.
  static constexpr int kProbQuads = Config::kBlockM / 8;
  // As few as avoid spills, since these kernels are bound by shared memory's bandwidth. Of those
  // with score mods, only the ones with a nonlinear function or two q_blocks in a step need any.
  static constexpr int kStashedQuads = [] {
    if (Config::kWgSchedule == WgSchedule::kLean) return 2;
    if (Config::kQBlocks == 1) return Config::kHasNonlinearFunction ? 5 : 0;
    return Config::kIsGeneral || Config::kHasNonlinearFunction ? 8 : 4;
  }();
  static_assert(kStashedQuads <= kChunkSide / 8);

  FMHA_DEVICE void wait_for_operands_at(PipelineState<Config::kQueryStages> at) {
    wait_for_all(shared_.query_pipeline.filled(at), shared_.dout_pipeline.filled(at));
  }

  // The operands of dP.
  FMHA_DEVICE auto own_values() const { return wgmma::k_major(&shared_.values, 0, 0, first_key_); }
  FMHA_DEVICE auto dout() const { return wgmma::k_major(shared_.dout, dout_state().stage()); }

  FMHA_DEVICE auto strided(float4* buffer) const {
    return
        [own = buffer + thread()](int index) -> float4& { return own[index * kWarpgroupThreads]; };
  }

  FMHA_DEVICE auto chunk_buffer(int chunk) const {
    return strided(shared_.chunks[dq_state_.count() % Config::kDqStages][Config::buffer_of(chunk)]);
  }

  FMHA_DEVICE auto query_state() const {
    if constexpr (kHasQueryState) {
      return query_state_;
    } else {
      return state_;
    }
  }
  FMHA_DEVICE auto dout_state() const { return PipelineState<Config::kDoutStages>(query_state()); }
  FMHA_DEVICE int thread() const {
    return Config::kHasBlockRuns && Config::kQBlocks == 1 ? opaque(threadIdx.x) % kWarpgroupThreads
                                                          : warp_ * kWarpSize + lane_index();
  }

  // After the writes of all its lanes.
  static FMHA_DEVICE void arrive_as_warp(Barrier& barrier, bool does = true) {
    __syncwarp();
    if (does & (lane_index() == 0)) barrier.arrive();
  }

  SharedStorage<Config>& shared_;
  const int first_key_, warp_;
  PipelineState<2> state_;
  PipelineState<Config::kQueryStages> query_state_;
  PipelineState<2> dq_state_;  // The step whose dQ comes next, which may lag.
};

}  // namespace fmha::sm90_backward
