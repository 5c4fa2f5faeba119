// Sizes and shared memory of the Hopper backward kernel for head sizes over 256.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "core/dispatch/sm90_backward_variants.h"
#include "core/scheduler/masked_backward_tile.h"
#include "kernels/sm90/wide_backward/params.h"

namespace fmha::sm90_wide_backward {

// A quarter of a block's columns.
using Quarter = SmemTile<kBlock, 128>;
inline constexpr int kQuarters = 4;

enum Warpgroup { kLeader, kFollower };

template <class ElementType, const Variant& kVariant>
struct Config : FeaturesOf<kVariant> {
  using Element = ElementType;
  using Params = sm90_wide_backward::Params;
  static constexpr int kBlockM = kBlock, kBlockN = kBlock, kQBlocks = 1;
  static constexpr bool kHasBlockRuns = kVariant.always_has(kRowTable);
  static constexpr bool kHasOneBranch = true, kRemembersVisibleKeys = false;
  static constexpr bool kMayStash = kVariant.may_have(kScoreMods);
  static constexpr int kBuffers = kMayStash ? 12 : 13;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  // Only the leader has a softmax.
  static constexpr int kProducerRegisters = 56, kLeaderRegisters = 240, kFollowerRegisters = 208;

  using Tile = std::conditional_t<kHasBlockRuns, MaskedBackwardTile<kBlock, kBlock>, BackwardTile>;
};

// How a role uses the buffers. The first hold a tile's resident operands: K, or for dQ Q, and then
// but for dV, V or dO. The others are a ring for the quarters that stream by.
template <class Config, Role kRole>
struct Layout {
  static constexpr bool kHasDp = kRole != Role::kDv;
  static constexpr int kResidents = (1 + kHasDp) * kQuarters;
  static constexpr int kStages = Config::kBuffers - kResidents;

  // How many quarters each of a step's GEMMs takes.
  int of_qk, of_dp, of_gradient[2];

  FMHA_DEVICE explicit Layout(const ForwardProblem& problem) {
    const int of_values = ceil_div(problem.value_size, Quarter::kColumns);
    of_qk = ceil_div(problem.head_size, Quarter::kColumns), of_dp = kHasDp ? of_values : 0;
    // The warpgroups take alternate quarters of the gradient.
    const int all = kHasDp ? of_qk : of_values;
    of_gradient[kLeader] = all > 2 ? 2 : 1, of_gradient[kFollower] = all > 3 ? 2 : 1;
  }
};

// One step, as it is announced to all warps.
template <class Config>
struct alignas(16) Announcement {
  QBlockStats stats;
  typename Config::Tile tile;  // With the step's keys. It does not exist after the last step.
  BackwardStep place;
  bool is_first, is_last;  // Of those that add to the same gradient.
  bool has_pairs;          // Or else that gradient is zero.
  bool is_interior;
};

template <class Config>
struct SharedStorage {
  static constexpr int kSteps = 4;

  Quarter buffers[Config::kBuffers];
  // dP goes to the leader through both, and P or dS comes back through the first.
  SmemTile<kBlock, kBlock> exchange[2];
  std::conditional_t<Config::kMayStash, SmemTile<kBlock, kBlock>, char> stash;  // A score mod's.
  Announcement<Config> steps[kSteps];
  typename Config::Tile tiles[1 + Config::kHasBlockRuns];

  Pipeline<kSteps> step_pipeline;
  Pipeline<1> resident_pipelines[2], exchange_pipeline;
  // A warpgroup passes over the other's stages, so it could not tell the phases of a shared
  // barrier.
  Barrier stage_full[2][Config::kBuffers - kQuarters], stage_empty[Config::kBuffers - kQuarters];
  Barrier dp_given, unclean_rows_loaded[2];

  FMHA_DEVICE void initialize(Role role) {
    step_pipeline.initialize(2 * kWarpgroupWarps + 2);
    for (auto& pipeline : resident_pipelines) pipeline.initialize(kWarpgroupWarps);
    exchange_pipeline.initialize((role == Role::kDq ? 2 : 1) * kWarpgroupWarps, kWarpgroupWarps);
    for (auto& barriers : stage_full) {
      for (Barrier& barrier : barriers) barrier.init(1);
    }
    for (Barrier& barrier : stage_empty) barrier.init(kWarpgroupWarps);
    dp_given.init(kWarpgroupWarps);
    for (Barrier& barrier : unclean_rows_loaded) barrier.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // A whole warp.
  template <class Work>
  FMHA_DEVICE void for_each_step(Work work) {
    for (PipelineState<kSteps> state;; state.advance()) {
      step_pipeline.wait(state);
      const auto& step = steps[state.stage()];
      if (!any_lane(step.tile.exists())) return;
      work(step);
      __syncwarp();
      step_pipeline.release(state);
    }
  }
};

// The dK launch notes here that a head's keys or values needed saturating. It starts at zero.
FMHA_DEVICE int& has_huge_keys(const BackwardProblem& problem, const BackwardTile& tile) {
  const int head = tile.key_head * problem.forward.group_heads;
  return problem.scratch.dq_semaphore[problem.q_block_index(tile.batch, head, 0)];
}

}  // namespace fmha::sm90_wide_backward
