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
        const Source source = source_of<!kStreamsKeys>(step, second);
        // Its only buffer comes free just before it is needed again: too late to go to memory.
        if (state.count() > 0 && cute::elect_one_sync())
          tma_prefetch_tile<Block>(*source.map, source.origin);
        __syncwarp();
        load<!kStreamsKeys>(block, step, source, shared_.resident_pipelines[second].acquire(state));
      }
      state.advance();
    });
  }

  // In the order in which the tensor cores take them. The follower's share of a step's gradient
  // comes within the next step, which is why this warp holds on to two.
  FMHA_DEVICE void load_streams() {
    using State = PipelineState<SharedStorage<Config>::kSteps>;
    Source pending = {};
    for (State state;; state.advance()) {
      shared_.step_pipeline.wait(state);
      const Step& step = shared_.steps[state.stage()];
      if (!any_lane(step.tile.exists())) return;
      if (any_lane(step.has_pairs)) {
        const Source first = source_of<kStreamsKeys>(step, false);
        stream(step, first, kLeader, layout_.of_qk, 0, 1);
        const Source second = source_of<kStreamsKeys>(step, true);
        if constexpr (Own::kHasDp) stream(step, second, kFollower, layout_.of_dp, 0, 1);
        if (!any_lane(step.is_first)) finish(State(state.count() - 1), pending);
        pending = Own::kHasDp ? first : second;
        stream(step, pending, kLeader, layout_.of_gradient[kLeader], kLeader, 2);
        if (any_lane(step.is_last)) finish(state, pending);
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

  // Where a step finds one operand's block.
  struct Source {
    const CUtensorMap* map;
    BoxOrigin origin;
    bool is_clean;  // Then TMA alone loads it.
  };

  template <bool kIsOfKeys>
  FMHA_DEVICE Range live_rows(const Step& step) const {
    const Visibility& visibility = step.tile.visibility;
    return kIsOfKeys ? visibility.live_keys() : visibility.transposed().live_keys();
  }

  template <bool kIsOfKeys>
  FMHA_DEVICE int tokens() const {
    return kIsOfKeys ? problem_.forward.keys : problem_.forward.queries;
  }

  // Consumers saturate resident keys themselves.
  template <bool kIsOfKeys>
  FMHA_DEVICE bool may_hold_nan(const Step& step) const {
    if (!kIsOfKeys) return any_lane(step.stats.has_rows_to_clear);
    return kStreamsKeys && problem_.confines_nan() &&
           any_lane(__ldg(&has_huge_keys(problem_, step.tile)));
  }

  // `is_second` picks V instead of K, or dO instead of Q.
  template <bool kIsOfKeys>
  FMHA_DEVICE Source source_of(const Step& step, bool is_second) const {
    const BackwardTile& tile = step.tile;
    Source source;
    if constexpr (kIsOfKeys) {
      const BatchSharing& sharing =
          is_second ? problem_.forward.value_batch : problem_.forward.key_batch;
      source = {is_second ? &params_.value : &params_.key,
                {sharing.element_for(tile.batch), tile.first_key, tile.key_head}};
    } else {
      const int head = tile.first_head + step.place.head + (is_second ? 0 : tile.gap_heads);
      source = {is_second ? &params_.dout : &params_.query,
                {tile.batch, step.place.block * kBlock, head}};
    }
    const Range live = live_rows<kIsOfKeys>(step);
    const int first = source.origin.token, end = min(first + kBlock, tokens<kIsOfKeys>());
    source.is_clean =
        !may_hold_nan<kIsOfKeys>(step) && !any_lane(first < live.begin || live.end < end);
    return source;
  }

  template <bool kIsOfKeys, class Target>
  FMHA_DEVICE void load(Target& target, const Step& step, const Source& source, Barrier& full) {
    loader_.load(target, *source.map, source.origin, live_rows<kIsOfKeys>(step),
                 tokens<kIsOfKeys>(), full, may_hold_nan<kIsOfKeys>(step), [&] {
                   if constexpr (kIsOfKeys) {
                     target.change_rows(0, kBlock, [](uint4& chunk) {
                       saturate<typename Config::Element>(chunk);
                     });
                   } else {
                     clear_marked_rows(target, &step.stats);
                   }
                 });
  }

  // The tensor cores take a quarter in 256 cycles, so this must take fewer.
  FMHA_DEVICE void stream(const Step& step, Source source, Warpgroup taker, int count, int first,
                          int stride) {
    source.origin.column = first * Quarter::kColumns;
#pragma unroll 1
    for (; count > 0; --count, source.origin.column += stride * Quarter::kColumns) {
      const int stage = ring_.stage();
      Quarter& target = shared_.buffers[Own::kResidents + stage];
      Barrier& full = shared_.stage_full[taker][stage];
      shared_.stage_empty[stage].wait(ring_.phase() ^ 1);
      ring_.advance();
      if (__builtin_expect(!source.is_clean, false)) {
        load<kStreamsKeys>(target, step, source, full);
      } else if (cute::elect_one_sync()) {
        tma_load_tile(target, kBlock, *source.map, source.origin, CacheHint::EVICT_NORMAL, full);
      }
      __syncwarp();
    }
  }

  FMHA_DEVICE void finish(PipelineState<SharedStorage<Config>::kSteps> state,
                          const Source& source) {
    stream(shared_.steps[state.stage()], source, kFollower, layout_.of_gradient[kFollower],
           kFollower, 2);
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
