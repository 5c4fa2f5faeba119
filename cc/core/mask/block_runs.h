// Finds the blocks of a tile that a mask leaves, from the last to the first.
#pragma once

#include "core/mask/row_info.h"

namespace fmha {

// Consecutive blocks, none of them hidden, with at most one run of full ones. The kernels go
// through a stretch as they go through a plain tile, so a tile with holes is just several of them.
struct Stretch {
  Range blocks, interior;
};

// `search(blocks, test)` gives the end of the last of `blocks` that passes `test`, or else their
// beginning. `blocks` ends with one that is not hidden.
template <class Search, class CoverOf>
FMHA_HOST_DEVICE Stretch last_stretch(Range blocks, Search search, CoverOf cover_of) {
  Stretch stretch = {blocks, {}};
  // One call in a loop, since each is a lot of code.
#pragma unroll 1
  for (int run = 0; run < 3; ++run) {
    const Cover cover = run == 1 ? Cover::kFull : Cover::kPartial;
    blocks.end = search(blocks, [&](int block) { return cover_of(block) != cover; });
    if (run == 0) stretch.interior.end = blocks.end;
    if (run == 1) stretch.interior.begin = blocks.end;
  }
  stretch.blocks.begin = blocks.end;
  return stretch;
}

// Drops the hidden blocks at the end.
template <class Search, class CoverOf>
FMHA_HOST_DEVICE Range up_to_last_visible(Range blocks, Search search, CoverOf cover_of) {
  return {blocks.begin,
          search(blocks, [&](int block) { return cover_of(block) != Cover::kHidden; })};
}

}  // namespace fmha
