// The kernels that bring a float32 call's operands into float16.
#pragma once

#include "core/problem/float16_copies.h"
#include "kernels/kernel_image.h"

namespace fmha::float16_copies {

// A warp takes a few rows of one key head.
struct Params {
  static constexpr int kWarps = 4, kWarpRows = 16;

  Float16Copies copies;
  FastDivmod key_heads, chunks[Float16Copies::kArrays];
  int64_t end_warps[Float16Copies::kArrays];

  Params(const Float16Copies& copies, int arrays)
      : copies(copies), key_heads(copies.problem.key_heads) {
    int64_t warps = 0;
    for (int array = 0; array < Float16Copies::kArrays; ++array) {
      if (const auto& own = copies.operands[array]; own.source && array < arrays) {
        chunks[array] = FastDivmod(ceil_div(own.tokens * own.group_heads.value(), kWarpRows));
        warps += int64_t{own.elements} * key_heads.value() * chunks[array].value();
      }
      end_warps[array] = warps;
    }
  }

  int blocks() const { return ceil_div<int64_t>(end_warps[Float16Copies::kArrays - 1], kWarps); }
};

struct LiveTokenParams {
  Float16Copies copies;
  FastDivmod splits;  // So many warps share the keys of 32 queries.
  int warps;

  explicit LiveTokenParams(const Float16Copies& copies) : copies(copies) {
    constexpr int kEnoughWarps = 4096;
    const LiveTokens& queries = copies.operands[Float16Copies::kQuery].live;
    const int groups = copies.problem.batch * queries.heads * queries.head_words;
    const int key_words = copies.operands[Float16Copies::kKey].live.head_words;
    splits = FastDivmod(clamp(kEnoughWarps / groups, 1, key_words));
    warps = groups * splits.value();
  }

  int blocks() const { return ceil_div(warps, Params::kWarps); }
};

// Fills in the `LiveTokens`, which start as zeros.
KernelImage live_tokens_image();

// The same for the `RowNorms` and the columns' maxima.
KernelImage measure_image();

// Writes the copies and the scales.
KernelImage copy_image();

}  // namespace fmha::float16_copies
