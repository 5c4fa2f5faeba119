// What the decode kernel's options make of a block's scores, for a lane's two rows.
#pragma once

#include "kernels/common/score_mod/alibi.cuh"
#include "kernels/common/score_mod/soft_cap.cuh"
#include "kernels/decode/gemms.cuh"

namespace fmha::decode {

// A tile's rows run over the heads of a GQA group, and then over tokens.
struct QueryRow {
  int token, head_in_group;

  static FMHA_DEVICE QueryRow at(const ForwardProblem& problem, int row) {
    // Exact, as a tile has few rows.
    const int token = __fdividef(row + 0.5f, problem.group_heads);
    return {token, row - token * problem.group_heads};
  }
};

class Logits {
 public:
  FMHA_DEVICE explicit Logits(const Params& params)
      : problem_(params.problem), step_(params.step), options_(params.step.options) {}

  // Rows past the sequence's last repeat its last token.
  FMHA_DEVICE void start_tile(const DecodeSplit& split, int key_head, int first_row) {
    split_ = &split, first_row_ = first_row;
    interior_ = span().visibility(problem_.window).keys_of_all({0, span().queries});
    if (options_.mask.values) interior_.end = min(interior_.end, span().keys - options_.mask_keys);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      slopes_[row] = options_.slopes.at(split_->element, key_head, own(row).head_in_group, 0.f);
    }
  }

  // Whether all rows see all keys of a block.
  FMHA_DEVICE bool is_interior(int first_key) const {
    return interior_.begin <= first_key && first_key + kDecodeBlockKeys <= interior_.end;
  }

  // Whether some row may not see a key that is loaded.
  FMHA_DEVICE bool hides_live_keys() const { return span().queries > 1 || options_.mask.values; }

  // For scores that have been scaled.
  FMHA_DEVICE void modify(Scores& scores, int first_key) const {
    if (const float cap = options_.soft_cap; cap > 0) {
      const float inverse = __fdividef(1.f, cap);
#pragma unroll
      for (float& score : scores.values) score = cap * score_mod::SoftCap::forward(score, inverse);
    }
    if (options_.slopes.values) {
      for_each_pair(scores, first_key, [&](float& score, int row, int key) {
        const int position = span().keys - span().queries + own(row).token;
        score = score_mod::Alibi::forward(score, 1.f, slopes_[row], abs(position - key));
      });
    }
  }

  FMHA_DEVICE void mask(Scores& scores, int first_key) const {
    const Range keys[] = {keys_of(own(0).token), keys_of(own(1).token)};
    for_each_pair(scores, first_key, [&](float& score, int row, int key) {
      bool is_visible = keys[row].contains(key);
      const int column = key - (span().keys - options_.mask_keys);
      if (options_.mask.values && is_visible && column >= 0) {
        const int64_t token = span().first_query + own(row).token;
        is_visible = options_.mask.of(split_->element)[token * options_.mask_keys + column];
      }
      score = is_visible ? score : -INFINITY;
    });
  }

 private:
  FMHA_DEVICE const Span& span() const { return split_->work.span; }

  FMHA_DEVICE QueryRow own(int row) const {
    const QueryRow found = QueryRow::at(problem_, first_row_ + row_in_warp(row));
    return {min(found.token, span().queries - 1), found.head_in_group};
  }

  FMHA_DEVICE Range keys_of(int token) const {
    const Visibility visibility = span().visibility(problem_.window);
    const int depth = step_.draft_depths.at(split_->element, 0, span().first_query + token, -1);
    if (depth < 0) return visibility.keys_of(token);
    const int begin = visibility.keys_of(min(depth, span().queries - 1)).begin;
    return {min(begin, span().keys - span().queries), span().keys};
  }

  template <class Visit>
  static FMHA_DEVICE void for_each_pair(Scores& scores, int first_key, Visit visit) {
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index) {
      const int row = index / Scores::kSlots, slot = index % Scores::kSlots;
      visit(scores.at(row, slot), row, first_key + column_of_slot(slot, quad_lane()));
    }
  }

  const ForwardProblem& problem_;
  const ServingStep& step_;
  const DecodeOptions& options_;
  const DecodeSplit* split_;  // In shared memory.
  int first_row_;
  Range interior_;
  float slopes_[kLaneRows];
};

}  // namespace fmha::decode
