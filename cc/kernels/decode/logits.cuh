// What the decode kernel's options make of a block's scores, for a lane's two rows.
#pragma once

#include "kernels/common/score_mod/alibi.cuh"
#include "kernels/common/score_mod/soft_cap.cuh"
#include "kernels/decode/gemms.cuh"

namespace fmha::decode {

// A tile's rows run over the heads of a GQA group, and then over tokens.
struct QueryRow {
  int token, head_in_group;

  static FMHA_DEVICE QueryRow at(const Params& params, int row) {
    const auto [token, head] = params.batch.group_heads.divmod(row);
    return {token, head};
  }

  // In the query and the output, for one of the tile's heads.
  FMHA_DEVICE int index(const ForwardProblem& problem, const DecodeSplit& split, int head) const {
    return split.first_row + token * problem.query_heads + head * problem.group_heads +
           head_in_group;
  }
};

class Logits {
 public:
  FMHA_DEVICE explicit Logits(const Params& params)
      : params_(params), options_(params.step.options) {}

  FMHA_DEVICE void start_tile(const DecodeSplit& split, int key_head, int first_row) {
    split_ = &split, first_row_ = first_row;
    const DecodeSequence work = split.work;
    const int end = min(params_.batch.keys_of(work, 0).end, work.keys.end - options_.mask_keys);
    interior_ = {params_.batch.keys_of(work, work.queries - 1).begin, end};
    if (__builtin_expect(params_.changes_scores, false)) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row)
        slopes_[row] = options_.slopes.at(split.element, key_head, own(row).head_in_group, 0.f);
    }
  }

  // Whether all rows see all keys of a block.
  FMHA_DEVICE bool is_interior(int first_key) const {
    return interior_.begin <= first_key && first_key + kDecodeBlockKeys <= interior_.end;
  }

  // Whether some row may not see a key that is loaded.
  FMHA_DEVICE bool hides_live_keys() const { return work().queries > 1 || options_.mask.values; }

  // For scores that have been scaled.
  FMHA_DEVICE void modify(Scores& scores, int first_key) const {
    if (__builtin_expect(!params_.changes_scores, true)) return;
    if (const float cap = options_.soft_cap; cap > 0) {
      const float inverse = __fdividef(1.f, cap);
#pragma unroll
      for (float& score : scores.values) score = cap * score_mod::SoftCap::forward(score, inverse);
    }
    if (!options_.slopes.values) return;
    for_each_pair(scores, first_key, [&](float& score, int row, int key) {
      const int position = work().keys.end - work().queries + own(row).token;
      score = score_mod::Alibi::forward(score, 1.f, slopes_[row], abs(position - key));
    });
  }

  // By the length alone.
  FMHA_DEVICE void hide_dead_keys(Scores& scores, int first_key) const {
    const int end = work().keys.end;
    for_each_pair(scores, first_key,
                  [&](float& score, int, int key) { score = key < end ? score : -INFINITY; });
  }

  FMHA_DEVICE void mask(Scores& scores, int first_key) const {
    const Range keys[] = {keys_of(own(0).token), keys_of(own(1).token)};
    for_each_pair(scores, first_key, [&](float& score, int row, int key) {
      score = keys[row].contains(key) ? score : -INFINITY;
    });
    if (!options_.mask.values) return;
    const uint8_t* const first =
        options_.mask.of(split_->element) + int64_t{work().first_query} * options_.mask_keys;
    const int first_column = work().keys.end - options_.mask_keys;
    for_each_pair(scores, first_key, [&](float& score, int row, int key) {
      const int column = key - first_column;
      if (is_below(column, options_.mask_keys) &&
          !first[int64_t{own(row).token} * options_.mask_keys + column])
        score = -INFINITY;
    });
  }

 private:
  FMHA_DEVICE const DecodeSequence& work() const { return split_->work; }

  // Rows past the sequence's last repeat its last token.
  FMHA_DEVICE QueryRow own(int row) const {
    const QueryRow found = QueryRow::at(params_, first_row_ + row_in_warp(row));
    return {min(found.token, work().queries - 1), found.head_in_group};
  }

  FMHA_DEVICE Range keys_of(int token) const {
    const int depth =
        params_.step.draft_depths.at(split_->element, 0, work().first_query + token, -1);
    const Range keys =
        params_.batch.keys_of(work(), depth < 0 ? token : min(depth, work().queries - 1));
    return depth < 0 ? keys
                     : Range{min(keys.begin, work().keys.end - work().queries), work().keys.end};
  }

  template <class Visit>
  static FMHA_DEVICE void for_each_pair(Scores& scores, int first_key, Visit visit) {
#pragma unroll
    for (int index = 0; index < kLaneRows * Scores::kSlots; ++index) {
      const int row = index / Scores::kSlots, slot = index % Scores::kSlots;
      visit(scores.at(row, slot), row, first_key + column_of_slot(slot, quad_lane()));
    }
  }

  const Params& params_;
  const DecodeOptions& options_;
  const DecodeSplit* split_;  // In shared memory.
  int first_row_;
  Range interior_;
  float slopes_[kLaneRows] = {};
};

}  // namespace fmha::decode
