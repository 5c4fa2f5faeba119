// A CTA's way through its list, 16 keys at a time, with two steps' keys and values on their way.
#pragma once

#include "core/fragment_layout.h"
#include "kernels/sparse/row_gather.cuh"
#include "kernels/sparse/team.cuh"

namespace fmha::sparse {

// 16 positions of a list. Lane `i` knows the key of column `i`, and its row in memory.
struct Step {
  int key, row;
  uint32_t listed;  // A bit for each key that the query sees.

  FMHA_DEVICE bool exists() const { return listed != 0; }
  FMHA_DEVICE bool lists_slot(int slot) const {
    return listed >> column_of_slot(slot, quad_lane()) & 1;
  }
};

// It runs backwards. A list's first keys are often attention sinks, and each step after them would
// truncate a little of their large terms.
template <class Element, int kCacheBytes = 2>
class ListWalk {
 public:
  // It starts the first gathers.
  FMHA_DEVICE ListWalk(const SparseProblem& problem, const SparseTile& tile, const Team& team,
                       Range positions)
      : attention_(problem.attention),
        team_(team),
        list_(problem, tile),
        positions_(list_.visible.empty() ? Range{} : positions),
        first_(positions_.empty() ? -kStepKeys : (positions_.end - 1) / kStepKeys * kStepKeys),
        key_rows_(StoredRows::of(attention_, attention_.key_batch, tile.element, tile.key_head)),
        value_rows_(
            StoredRows::of(attention_, attention_.value_batch, tile.element, tile.key_head)),
        keys_(attention_.key, attention_.head_size, key_rows_, team.first_column()),
        values_(attention_.value, attention_.value_size, value_rows_, team.first_column()) {
    load_entry();
    gather(step_ = advance(), 0), gather(next_ = advance(), 1);
  }

  // Calls `visit(step, stage)` for each step in which the query sees a key.
  template <class Visit>
  FMHA_DEVICE void for_each_step(Visit visit) {
#pragma unroll 1
    for (int stage = 0; step_.exists(); stage ^= 1) {
      const Step later = advance();
      cp_async_wait<CtaShape::kStages - 1>();
      if (kCacheBytes == 1 && team_.fills(stage)) widen(stage);
      __syncthreads();
      visit(step_, stage);
      __syncthreads();
      gather(later, stage);
      step_ = next_, next_ = later;
    }
  }

  FMHA_DEVICE const KeyList& list() const { return list_; }
  FMHA_DEVICE bool saw_bad_page() const { return any_lane(saw_bad_page_); }

 private:
  using Gather = RowGather<kStepKeys, kCacheBytes>;

  FMHA_DEVICE int position() const { return first_ + lane_index() % kStepKeys; }

  FMHA_DEVICE void load_entry() { entry_ = list_.entry_at(position(), positions_); }

  FMHA_DEVICE Step take_step() {
    const int key = list_.key_at(position(), entry_);
    first_ -= kStepKeys;
    return {key, KeyList::kNone, __ballot_sync(kAllLanes, key != KeyList::kNone)};
  }

  // Passes over steps in which the query sees nothing.
  FMHA_DEVICE Step advance() {
    Step step = take_step();
#pragma unroll 1
    while (!step.exists() && first_ >= positions_.begin) load_entry(), step = take_step();
    step.row = list_.row_of(step.key);
    load_entry();  // Within the loop, a register move would wait for it at once.
    return step;
  }

  FMHA_DEVICE void gather(const Step& step, int stage) {
    saw_bad_page_ |= step.key != KeyList::kNone && step.row == KeyList::kNone;
    if (step.exists() && team_.fills(stage)) {
      keys_.copy(team_.keys(stage), 0, step.row);
      if (!attention_.is_mla) values_.copy(team_.values(stage), 0, step.row);
      if (kCacheBytes == 1 && team_.first_column() == 0 && lane_index() < kStepKeys) {
        gather_scale(team_.scales(stage), attention_.key_scales, key_rows_, step.row);
        gather_scale(team_.scales(stage) + kStepKeys, attention_.value_scales, value_rows_,
                     step.row);
      }
    }
    cp_async_commit();
  }

  static FMHA_DEVICE void gather_scale(float* target, const BlockScales& source, StoredRows rows,
                                       int row) {
    if (source.is_by_row)
      cp_async_float(target[lane_index()], source.values + (rows.first + row), row >= 0);
  }

  FMHA_DEVICE void widen(int stage) const {
    Gather::template widen<Element>(attention_.key_type, team_.keys(stage), 0);
    if (!attention_.is_mla)
      Gather::template widen<Element>(attention_.value_type, team_.values(stage), 0);
  }

  const ForwardProblem& attention_;
  const Team& team_;
  const KeyList list_;
  const Range positions_;
  int first_;
  int entry_;  // Loaded a step ahead.
  const StoredRows key_rows_, value_rows_;
  const Gather keys_, values_;
  Step step_, next_;
  bool saw_bad_page_ = false;
};

}  // namespace fmha::sparse
