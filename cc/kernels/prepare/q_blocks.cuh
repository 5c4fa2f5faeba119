// Before and after a backward kernel, a block of threads takes one band of 64 query rows.
#pragma once

#include "arch/warp.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {

struct Band {
  int batch, head, first_token;
  int64_t index;
};

// The last come first, since what the kernel before wrote last is still in L2.
FMHA_DEVICE int reversed_block(int blocks) { return blocks - 1 - blockIdx.x; }

// Neighbouring numbers are for neighbouring heads, whose rows lie side by side in memory.
FMHA_DEVICE Band band_at(const BandParameters& parameters, int number) {
  const auto [batch_and_band, head] = parameters.query_heads.divide(number);
  const auto [batch, band] = parameters.head_bands.divide(batch_and_band);
  return {batch, head, band * kChunkSide, parameters.problem.band_index(batch, head, band)};
}

}  // namespace fmha::prepare
