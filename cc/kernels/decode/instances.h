// The decode kernels: paged attention for sequences with few queries, at the speed of memory.
#pragma once

#include <vector>

#include "core/problem/serving_step.h"
#include "core/scheduler/decode_schedule.h"
#include "kernels/kernel_image.h"

namespace fmha::decode {

struct Params {
  ForwardProblem problem;
  ServingStep step;
  DecodeScratch scratch;
  DecodeBatch batch;
  // One branch on each of these skips code that most calls do not need.
  bool has_several_pools, has_factors, changes_scores;
};

struct Instance {
  int head_size, value_size;  // The largest it takes.
  bool is_mla;
  int cache_bytes;  // Of an element.
  int max_unsplit_keys;
  KernelImage image;
};

// Smaller head sizes come first.
const std::vector<Instance>& hopper_instances();
const std::vector<Instance>& portable_instances();

}  // namespace fmha::decode
