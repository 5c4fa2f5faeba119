// One call that merges attention states (pairs of O and lse), with checked sizes.
#pragma once

#include <cstdint>

#include "core/data_type.h"
#include "core/integers.h"
#include "core/limits.h"

namespace fmha {

// The most parts that may be separate arrays. Their addresses travel as kernel parameters.
inline constexpr int kMaxSeparateParts = 32;

// Results are [outer, groups, inner] rows. Parts are either one array of [outer, parts, inner]
// rows, or `parts` arrays of [outer, inner] rows. A row has `size` elements in `outs` and one in
// `lses`.
struct MergeProblem {
  DataType part_type, out_type;
  int rows, parts, size;
  FastDivmod groups, inner;

  bool is_stacked;
  const void* outs[kMaxSeparateParts];
  const float* lses[kMaxSeparateParts];  // Null for a plain sum.
  const float* lse_lows;                 // Only for split-KV: what the rounding of `lses[0]` lost.
  const int* offsets;  // [outer, groups + 1, inner]: each group's parts. Null for one group of all.
  const bool* where;   // [rows]: false keeps the first part as it is. May be null.

  // They may be the first part's arrays.
  void* out;
  float* lse;

  // Part p of a result row is row `first_row + p * part_rows()` of the array `array_of(p)`.
  struct Row {
    Range parts;
    int64_t first_row;
  };

  FMHA_HOST_DEVICE int array_of(int part) const { return is_stacked ? 0 : part; }
  FMHA_HOST_DEVICE int part_rows() const { return is_stacked ? inner.value() : 0; }

  // Offsets are clamped, so bad ones cannot lead out of bounds.
  FMHA_HOST_DEVICE Row row_at(int row) const {
    if (!is_stacked) return {{0, parts}, row};
    const auto [outer_and_group, in_inner] = inner.divmod(row);
    const int64_t outer = groups.divmod(outer_and_group).quotient;
    const int64_t first_row = outer * parts * inner.value() + in_inner;
    if (!offsets) return {{0, parts}, first_row};
    const int* offset = offsets + row + outer * inner.value();
    return {{clamp(offset[0], 0, parts), clamp(offset[inner.value()], 0, parts)}, first_row};
  }
};

}  // namespace fmha
