// The loads of the portable backward kernel, in which all threads share. Dead rows become zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/sm80/backward/config.cuh"

namespace fmha::sm80_backward {

template <class Target>
FMHA_DEVICE void copy_live_rows(Target& target, RowSource source, int first_row, Range live,
                                uint32_t thread = threadIdx.x) {
  const int own_first = first_row + opaque(copied_row(0, thread));
  const auto row_of = [&](int index) {
    const int row = own_first + index * kRowsCopiedAtOnce;
    return live.contains(row) ? row : -1;
  };
  cp_async_rows(target, source, row_of, thread);
}

template <class Operand>
FMHA_DEVICE StepSources sources_of(const BackwardProblem& problem, const BackwardTile& tile) {
  const ForwardProblem& forward = problem.forward;
  const int64_t token = int64_t{tile.batch} * forward.queries;
  const int step = forward.query_steps.token, heads = forward.query_heads;
  return {RowSource::of(forward.query, sizeof(Operand) * forward.head_size,
                        token * step + tile.first_head + tile.gap_heads, step),
          RowSource::of(problem.dout, sizeof(Operand) * forward.value_size,
                        token * heads + tile.first_head, heads),
          problem.scratch.stats + problem.q_block_index(tile.batch, tile.first_head, 0),
          tile.visibility.transposed().live_keys()};
}

FMHA_DEVICE RowSource key_source(const ForwardProblem& problem, const BackwardTile& tile,
                                 const void* array, const BatchSharing& sharing, int bytes) {
  const RowSteps steps = problem.key_steps;
  const int64_t token = int64_t{sharing.element_for(tile.batch)} * problem.keys;
  return RowSource::of(array, bytes, token * steps.token + tile.key_head * steps.head, steps.token);
}

// These loads join the next cp.async group.
template <class Config>
FMHA_DEVICE void load_keys_and_values(const ForwardProblem& problem, const BackwardTile& tile,
                                      SharedStorage<Config>& shared) {
  const auto load = [&](auto& target, const void* array, const BatchSharing& sharing, int size) {
    copy_live_rows(target, key_source(problem, tile, array, sharing, 2 * size), tile.first_key,
                   tile.visibility.live_keys());
  };
  load(shared.keys, problem.key, problem.key_batch, problem.head_size);
  if constexpr (Config::kReadsValues)
    load(shared.values, problem.value, problem.value_batch, problem.value_size);
}

}  // namespace fmha::sm80_backward
