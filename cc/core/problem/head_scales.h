// float32 calls on the float16 kernels. Each key head's operands are divided by powers of two, its
// scales, that bring them into float16's range, and its results are multiplied back.
#pragma once

#include "core/portability.h"

namespace fmha {

struct alignas(16) HeadScales {
  // The backward pass multiplies P by 2 to this power, or a long row's would be subnormal.
  static constexpr int kProbGain = 5;

  float scale;  // The call's, times those of Q and K.
  float out;    // V's.
  float dlse;   // The inverse of dP's.
  float dq, dk, dv, dlogits;
  int needs_tf32;  // If float16 cannot hold the head. The float16 kernels' results are then void.
};

// For the TF32 kernels that follow the float16 ones, and skip the heads that those have done.
struct HeadsLeft {
  const HeadScales* head_scales = nullptr;  // Null if all heads are left.
  const int* count;

  FMHA_HOST_DEVICE bool is_empty() const { return head_scales && *count == 0; }
  // The key head counts through the batch.
  FMHA_HOST_DEVICE bool contains(int key_head) const {
    return !head_scales || head_scales[key_head].needs_tf32;
  }
};

}  // namespace fmha
