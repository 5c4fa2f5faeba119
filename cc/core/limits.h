// The largest problems that the kernels take. Python checks the same limits, to explain them.
#pragma once

#include <cstdint>

namespace fmha {

inline constexpr int kMaxHeadSize = 512;
// MLA, where a value is the start of its key.
inline constexpr int kMaxMlaHeadSize = 576, kMaxMlaValueSize = 512;
// Tokens in a sequence. Twice this, plus a tile, still fits a 32-bit index.
inline constexpr int kMaxTokens = 1'000'000'000;
// Query heads, so that the rows which one tile spans fit in an int.
inline constexpr int kMaxHeads = 1 << 20;
// Rows over batch, tokens and heads. This bounds tiles and blocks, which are counted in ints.
inline constexpr int64_t kMaxRows = 2'000'000'000;
// Rows of split-KV partials, so that the plan counts them exactly in floats.
inline constexpr int64_t kMaxSplitKvRows = 1 << 24;
// Rows of dK and dV partials, so that an int counts the threads which reduce them.
inline constexpr int64_t kMaxDkvPartialRows = 1 << 24;
// What a CTA may use on compute capabilities 8.6, 8.9 and 12.x. The others allow more.
inline constexpr int kPortableSharedBytes = 99 * 1024;
// What an SM has on 8.0 and 8.7. On 9.0, 10.x and 11.x it has more.
inline constexpr int kLargeSmSharedBytes = 164 * 1024;
// What each CTA takes of that beyond its own.
inline constexpr int kReservedSharedBytes = 1024;

}  // namespace fmha
