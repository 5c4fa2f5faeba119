// Which of a call's queries see a key, and which keys a query sees. The others may hold anything,
// so they must not decide how float32 operands are scaled.
#pragma once

#include "core/problem/forward_problem.h"

namespace fmha {

// A bit for each token of an operand.
struct LiveTokens {
  static constexpr int kWordBits = 32;

  uint32_t* words = nullptr;  // [elements, heads, head_words]; null if all tokens are live.
  int heads;                  // It is 1 if they all have the same.
  int head_words;

  FMHA_HOST_DEVICE uint32_t* of_head(int element, int head) const {
    return words + (int64_t{element} * heads + min(head, heads - 1)) * head_words;
  }

  FMHA_HOST_DEVICE bool contains(int element, int head, int token) const {
    return !words || of_head(element, head)[token / kWordBits] >> token % kWordBits & 1;
  }
};

inline bool may_have_dead_tokens(const ForwardProblem& problem) {
  const bool has_bounds = problem.query_lengths.values || problem.key_lengths.values ||
                          problem.first_query_positions.values || !problem.is_dense();
  if (has_bounds || problem.options.has_row_masks || problem.options.bias.values) return true;
  const Visibility visibility = problem.assumed_visibility();
  const Range keys = visibility.live_keys(), queries = visibility.transposed().live_keys();
  return keys.end - keys.begin < problem.keys || queries.end - queries.begin < problem.queries;
}

inline bool heads_may_see_different_keys(const ForwardProblem& problem) {
  const auto varies = [&](const PairShape& shape) {
    const AxisMap& map = shape.key_heads;
    return shape.group_heads > 1 || (map.run_count > 0 && map.runs[0].inner.value() == 1);
  };
  const ScoreOptions& options = problem.options;
  return (options.mask.words && varies(options.mask.word_shape)) ||
         (options.bias.values && varies(options.bias.shape));
}

}  // namespace fmha
