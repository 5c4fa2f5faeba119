// TMA loads that replace dead (padding) rows with zeros. Dead data may be NaN, which a zero in P
// would not cancel in a GEMM.
#pragma once

#include "arch/tma.cuh"
#include "core/integers.h"

namespace fmha {

// Belongs to one warp, all of whose lanes call it.
class LiveRowLoader {
 public:
  // `spare` is a barrier for one arrival that nothing else uses.
  FMHA_DEVICE explicit LiveRowLoader(Barrier& spare) : spare_(spare) {}

  // Completes `full` once `target` holds the box with zeros outside the `live` tokens. Past the
  // array's `tokens` TMA itself gives zeros, so usually nothing needs cleaning.
  template <class Target>
  FMHA_DEVICE void load(Target& target, const CUtensorMap& map, BoxOrigin origin, Range live,
                        int tokens, Barrier& full) {
    load(target, map, origin, live, tokens, full, false, [] {});
  }

  // The same, where `clear_more` runs too if `has_more`.
  template <class Target, class Clear>
  FMHA_DEVICE void load(Target& target, const CUtensorMap& map, BoxOrigin origin, Range live,
                        int tokens, Barrier& full, bool has_more, Clear clear_more) {
    const bool is_clean = !has_more && live.begin <= origin.token &&
                          min(origin.token + Target::kRows, tokens) <= live.end;
    if (cute::elect_one_sync()) {
      tma_load_tile(target, Target::kRows, map, origin, CacheHint::EVICT_NORMAL,
                    is_clean ? full : spare_);
    }
    __syncwarp();
    if (is_clean) return;

    spare_.wait(state_.phase());
    state_.advance();
    const Range rows = live.from(origin.token);
    const auto clear = [](uint4& chunk) { chunk = {}; };
    const int lane = opaque(threadIdx.x) % kWarpSize;  // Producers have few registers.
    target.change_rows(0, clamp(rows.begin, 0, Target::kRows), clear, lane);
    target.change_rows(clamp(rows.end, 0, Target::kRows), Target::kRows, clear, lane);
    if (has_more) clear_more();
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == 0) full.arrive();
  }

 private:
  Barrier& spare_;
  PipelineState<1> state_;
};

}  // namespace fmha
