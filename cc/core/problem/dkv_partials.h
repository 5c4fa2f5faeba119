// The scratch of a split backward pass: the float32 partials of dK, those of dV, and if they are
// summed the semaphores that order that.
//
// Partials are [batch, key heads, keys, partials, head or value size], from `LastWave::first_row`.
#pragma once

#include "core/problem/backward_problem.h"

namespace fmha {

struct DkvPartials {
  static constexpr int kSemaphoreKeys = 16;  // A warp's. dK and dV each have their own.

  const BackwardProblem& problem;

  FMHA_HOST_DEVICE int64_t rows() const {
    return (problem.key_rows() - problem.splits.last_wave.first_row) * problem.splits.partials();
  }

  FMHA_HOST_DEVICE DkvArrays arrays() const {
    float* const keys = problem.partials_scratch;
    return {DataType::kFloat32, keys, keys + rows() * problem.forward.head_size};
  }

  FMHA_HOST_DEVICE int64_t row_of(int element, int key, int key_head, int part) const {
    const Splits& splits = problem.splits;
    const int64_t row = head_of(element, key_head) * problem.forward.keys + key;
    return (row - splits.last_wave.first_row) * splits.partials() + (splits.are_summed ? 0 : part);
  }

  // The rest is for `Splits::are_summed`.

  FMHA_HOST_DEVICE int64_t sums_words() const {
    return problem.key_rows() * (problem.forward.head_size + problem.forward.value_size);
  }

  FMHA_HOST_DEVICE int64_t semaphore_count() const {
    return head_of(problem.forward.batch, 0) * 2 * ceil_div(problem.forward.keys, kSemaphoreKeys);
  }

  FMHA_HOST_DEVICE int* semaphores() const {
    return reinterpret_cast<int*>(problem.partials_scratch + sums_words());
  }

  FMHA_HOST_DEVICE int* semaphore_of(int element, int key, int key_head, Role role) const {
    const int64_t warp =
        head_of(element, key_head) * ceil_div(problem.forward.keys, kSemaphoreKeys) +
        key / kSemaphoreKeys;
    return semaphores() + 2 * warp + (role == Role::kDk);
  }

  FMHA_HOST_DEVICE int64_t head_of(int element, int key_head) const {
    return int64_t{element} * problem.forward.key_heads + key_head;
  }
};

}  // namespace fmha
