// The producer's end of the V pipeline. In a retry, it holds back each block that may hide a key,
// until the values that are not finite have been cleared.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fmha::sm90_forward {

// All lanes call `acquire`, start the block's loads, and call `pass_on`.
template <class Config>
class ValueBuffers {
 public:
  using Position = PipelineState<Config::kValueStages>;

  FMHA_DEVICE ValueBuffers(const ForwardProblem& problem, SharedStorage<Config>& shared)
      : problem_(problem), shared_(shared) {}

  // Returns the barrier for the loads.
  FMHA_DEVICE Barrier& acquire(Position at, const typename Config::Tile& tile, int block) {
    Barrier& full = shared_.acquire(shared_.value_pipeline, shared_.value_landing, at);
    if (!is_retry()) return full;
    shared_.cleared_values[at.stage()].reset();
    is_held_ = Config::may_have(kScoreFunction) || problem_.options.bias.values;
#pragma unroll 1
    for (const Range interior : tile.interior) is_held_ |= !interior.contains(block);
    is_held_ = any_lane(is_held_);
    return is_held_ ? shared_.unchecked_values_loaded : full;
  }

  FMHA_DEVICE void pass_on(Position at) {
    if (!is_retry() || !is_held_) return;
    shared_.unchecked_values_loaded.wait(held_.phase());
    held_.advance();
    __syncwarp();
    auto& cleared = shared_.cleared_values[at.stage()];
#pragma unroll 1
    for (int word = 0; word < Config::kBlockN / kWarpSize; ++word) {
      cleared.template clear<Stored>(shared_.values[at.stage()], word);
    }
    fence_proxy_async();
    Barrier& full = shared_.value_pipeline.acquire(at);
    __syncwarp();
    if (problem_.is_paged() || lane_index() == 0) full.arrive();
    __syncwarp();
  }

 private:
  using Stored = std::conditional_t<Config::kIs8Bit, E4m3, typename Config::Element>;

  // A cache is cleared as it is widened, and latents once they have served as keys.
  FMHA_DEVICE bool is_retry() const {
    return !Config::kWidens && !Config::kIsMla && Config::is_retry(problem_.options);
  }

  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  PipelineState<1> held_;
  bool is_held_ = false;
};

}  // namespace fmha::sm90_forward
