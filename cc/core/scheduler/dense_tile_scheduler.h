// The forward tile scheduler for dense calls: cuts the queries into tiles, ordered longest first.
#pragma once

#include <cstdint>

#include "core/problem/forward_problem.h"
#include "core/scheduler/pack_gqa.h"
#include "core/scheduler/tile_order.h"

namespace fmha {

struct TilePlace {
  int batch, key_head, first_head, first_token;
};

struct DenseTileScheduler : PackGQA {
  TileOrder order;              // Each pack of heads is one of its columns.
  int first_token, token_step;  // Where a pack's first tile starts, and the way to its next.
  FastDivmod packs_per_batch;

  FMHA_HOST_DEVICE TilePlace place_of(int index) const {
    const auto [column, rank] = order.at(index);
    const auto [batch, pack] = packs_per_batch.divmod(column);
    return {batch, packs_per_key_head.divmod(pack).quotient, pack * pack_heads.value(),
            first_token + rank * token_step};
  }
};

inline DenseTileScheduler make_dense_scheduler(const ForwardProblem& problem, int wg_tiles,
                                               int num_sms) {
  DenseTileScheduler scheduler{PackGQA::of(problem.queries, problem.group_heads, wg_tiles, true)};
  scheduler.packs_per_batch = FastDivmod(problem.query_heads / scheduler.pack_heads.value());

  // With a right bound, late rows see the most keys. Counting tiles back from the last row also
  // leaves the partly filled one where it is cheapest.
  const bool bounded_left = problem.window.left < Window::kUnbounded;
  const bool bounded_right = problem.window.right < Window::kUnbounded;
  scheduler.first_token = bounded_right ? problem.queries - scheduler.tile_tokens : 0;
  scheduler.token_step = bounded_right ? -scheduler.tile_tokens : scheduler.tile_tokens;

  // Equal tiles run in step, and then the fewer heads at a time, the fewer reads miss L2.
  const bool equal_tiles = !bounded_left && !bounded_right;
  const int64_t section_bytes = (equal_tiles ? 1 : 8) << 20;
  const int64_t key_head_bytes = int64_t{problem.keys} * (problem.head_size + problem.value_size) *
                                 bytes_of(problem.input_type);
  const int64_t section_packs =
      max<int64_t>(section_bytes / key_head_bytes, 1) * scheduler.packs_per_key_head.value();
  const int ranks = ceil_div(problem.queries, scheduler.tile_tokens);
  scheduler.order =
      TileOrder(problem.batch * scheduler.packs_per_batch.value(), ranks, section_packs,
                equal_tiles ? 1 : columns_for_waves(2, ranks, num_sms));
  return scheduler;
}

}  // namespace fmha
