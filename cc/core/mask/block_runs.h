// Block runs: finds the blocks of a tile that a mask leaves visible, from the last to the first.
#pragma once

#include "core/mask/row_info.h"

namespace fmha {

// Consecutive blocks, none of them hidden, with at most one run of full ones. The kernels go
// through a block run as they go through a plain tile, so a tile with holes is just several of
// them.
struct BlockRun {
  Range blocks, interior;
};

// `search(blocks, test)` gives the end of the last of `blocks` that passes `test`, or else their
// beginning. `blocks` ends with one that is not hidden.
template <class Search, class KindOf>
FMHA_HOST_DEVICE BlockRun last_block_run(Range blocks, Search search, KindOf kind_of) {
  BlockRun block_run = {blocks, {}};
  // One call in a loop, since each is a lot of code.
#pragma unroll 1
  for (int run = 0; run < 3; ++run) {
    const BlockKind kind = run == 1 ? BlockKind::kFull : BlockKind::kPartial;
    blocks.end = search(blocks, [&](int block) { return kind_of(block) != kind; });
    if (run == 0) block_run.interior.end = blocks.end;
    if (run == 1) block_run.interior.begin = blocks.end;
  }
  block_run.blocks.begin = blocks.end;
  return block_run;
}

// Drops the hidden blocks at the end.
template <class Search, class KindOf>
FMHA_HOST_DEVICE Range up_to_last_visible(Range blocks, Search search, KindOf kind_of) {
  return {blocks.begin,
          search(blocks, [&](int block) { return kind_of(block) != BlockKind::kHidden; })};
}

}  // namespace fmha
