// The loads of the Hopper backward kernel for head sizes over 256: a warp for the resident
// operands, and one for those that stream.
#pragma once

#include "arch/live_rows.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/sm90/wide_backward/config.cuh"

namespace fmha::sm90_wide_backward {

template <class Config, Role kRole>
class Producer {
 public:
  FMHA_DEVICE Producer(const Params& params, SharedStorage<Config>& shared, int index)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        layout_(params.problem.forward),
        loader_(shared.unclean_rows_loaded[index]) {}

  FMHA_DEVICE void load_residents() {
    PipelineState<1> state;
    shared_.for_each_step([&](const Step& step) {
      if (!any_lane(step.is_first && step.has_pairs)) return;
#pragma unroll 1
      for (int second = 0; second <= Own::kHasDp; ++second) {
        auto& block = reinterpret_cast<Block*>(shared_.buffers)[second];
        // Its only buffer comes free just before it is needed again: too late to go to memory.
        if (state.count() > 0 && cute::elect_one_sync())
          tma_prefetch_tile<Block>(map_of<!kStreamsKeys>(second),
                                   origin_of<!kStreamsKeys>(step, second));
        __syncwarp();
        load<!kStreamsKeys>(block, step, second, 0,
                            shared_.resident_pipelines[second].acquire(state));
      }
      state.advance();
    });
  }

  // In the order in which the tensor cores take them. The follower's share of a step's gradient
  // comes within the next step, which is why this warp holds on to two.
  FMHA_DEVICE void load_streams() {
    using State = PipelineState<SharedStorage<Config>::kSteps>;
    for (State state;; state.advance()) {
      shared_.step_pipeline.wait(state);
      const Step& step = shared_.steps[state.stage()];
      if (!any_lane(step.tile.exists())) return;
      if (any_lane(step.has_pairs)) {
        stream(step, kLeader, false, layout_.of_qk, 0, 1);
        stream(step, kFollower, true, layout_.of_dp, 0, 1);
        if (!any_lane(step.is_first)) finish(State(state.count() - 1));
        stream(step, kLeader, !Own::kHasDp, layout_.of_gradient[kLeader], kLeader, 2);
        if (any_lane(step.is_last)) finish(state);
      } else {
        __syncwarp();
        shared_.step_pipeline.release(state);
      }
    }
  }

 private:
  using Step = Announcement<Config>;
  using Own = Layout<Config, kRole>;
  using Block = SmemTile<kBlock, kQuarters * Quarter::kColumns>;
  static constexpr bool kStreamsKeys = kRole == Role::kDq;

  // `is_second` picks V instead of K, or dO instead of Q.

  template <bool kIsOfKeys>
  FMHA_DEVICE const CUtensorMap& map_of(bool is_second) const {
    if (kIsOfKeys) return is_second ? params_.value : params_.key;
    return is_second ? params_.dout : params_.query;
  }

  template <bool kIsOfKeys>
  FMHA_DEVICE BoxOrigin origin_of(const Step& step, bool is_second, int column = 0) const {
    const BackwardTile& tile = step.tile;
    const ForwardProblem& problem = problem_.forward;
    if (kIsOfKeys) {
      const BatchSharing& sharing = is_second ? problem.value_batch : problem.key_batch;
      return {sharing.element_for(tile.batch), tile.first_key, tile.key_head, column};
    }
    const int head = tile.first_head + step.place.head + (is_second ? 0 : tile.gap_heads);
    return {tile.batch, step.place.block * kBlock, head, column};
  }

  template <bool kIsOfKeys, class Target>
  FMHA_DEVICE void load(Target& target, const Step& step, bool is_second, int column,
                        Barrier& full) {
    const CUtensorMap& map = map_of<kIsOfKeys>(is_second);
    const BoxOrigin origin = origin_of<kIsOfKeys>(step, is_second, column);
    const Visibility& visibility = step.tile.visibility;
    if constexpr (kIsOfKeys) {
      // Consumers saturate resident keys themselves.
      const bool is_huge = kStreamsKeys && problem_.confines_nan() &&
                           any_lane(__ldg(&has_huge_keys(problem_, step.tile)));
      loader_.load(
          target, map, origin, visibility.live_keys(), problem_.forward.keys, full, is_huge, [&] {
            target.change_rows(0, kBlock,
                               [](uint4& chunk) { saturate<typename Config::Element>(chunk); });
          });
    } else {
      loader_.load(target, map, origin, visibility.transposed().live_keys(),
                   problem_.forward.queries, full, any_lane(step.stats.has_rows_to_clear),
                   [&] { clear_marked_rows(target, &step.stats); });
    }
  }

  FMHA_DEVICE void stream(const Step& step, Warpgroup taker, bool is_second, int count, int first,
                          int stride) {
#pragma unroll 1
    for (int quarter = first; count > 0; --count, quarter += stride, ring_.advance()) {
      const int stage = ring_.stage();
      shared_.stage_empty[stage].wait(ring_.phase() ^ 1);
      load<kStreamsKeys>(shared_.buffers[Own::kResidents + stage], step, is_second,
                         quarter * Quarter::kColumns, shared_.stage_full[taker][stage]);
    }
  }

  FMHA_DEVICE void finish(PipelineState<SharedStorage<Config>::kSteps> state) {
    stream(shared_.steps[state.stage()], kFollower, !Own::kHasDp, layout_.of_gradient[kFollower],
           kFollower, 2);
    __syncwarp();
    shared_.step_pipeline.release(state);
  }

  const Params& params_;
  const BackwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const Own layout_;
  LiveRowLoader loader_;
  PipelineState<Own::kStages> ring_;
};

}  // namespace fmha::sm90_wide_backward
