// Tiles of top-k attention: some of the query heads that share a list, and a split of that list.
#pragma once

#include "core/problem/sparse_problem.h"

namespace fmha {

struct SparseTile {
  int element, key_head, token;
  int first_head, heads;  // The first counts through all query heads.
  int list, split;        // Lists count in the scheduler's order.

  FMHA_HOST_DEVICE int64_t first_row(const ForwardProblem& problem) const {
    return problem.row_index(element, token, first_head);
  }
};

// Tiles that share a list are neighbours, and a key head's are together, so its keys stay in L2.
class SparseScheduler {
 public:
  SparseScheduler(const ForwardProblem& problem, int tile_heads, int splits = 1)
      : head_tiles_(ceil_div(problem.group_heads, tile_heads)),
        splits_(splits),
        tokens_(problem.queries),
        key_heads_(problem.key_heads),
        tile_heads_(tile_heads),
        group_heads_(problem.group_heads),
        count_(problem.batch * problem.key_heads * problem.queries * head_tiles_.value() * splits) {
  }

  FMHA_HOST_DEVICE int count() const { return count_; }
  FMHA_HOST_DEVICE int splits() const { return splits_.value(); }

  FMHA_HOST_DEVICE SparseTile tile_at(int index) const {
    const auto [of_heads, head_tile] = head_tiles_.divmod(index);
    const auto [list, split] = splits_.divmod(of_heads);
    const auto [of_tokens, token] = tokens_.divmod(list);
    const auto [element, key_head] = key_heads_.divmod(of_tokens);
    const int first = head_tile * tile_heads_;
    return {element,
            key_head,
            token,
            key_head * group_heads_ + first,
            min(group_heads_ - first, tile_heads_),
            list,
            split};
  }

  // A split's share of so many positions. It starts at a multiple of `kStep`.
  template <int kStep>
  FMHA_HOST_DEVICE Range share_of(int positions, int split) const {
    const int each = splits_.divmod(ceil_div(positions, kStep) + splits() - 1).quotient * kStep;
    return {min(split * each, positions), min((split + 1) * each, positions)};
  }

 private:
  FastDivmod head_tiles_, splits_, tokens_, key_heads_;
  int tile_heads_, group_heads_, count_;
};

// One query's list, and what hides keys from it.
class KeyList {
 public:
  static constexpr int kNone = Pages::kNone;

  FMHA_HOST_DEVICE KeyList(const SparseProblem& problem, const SparseTile& tile)
      : lists_(problem.lists), pages_(problem.attention.pages) {
    const ForwardProblem& attention = problem.attention;
    const int64_t token = int64_t{tile.element} * attention.queries + tile.token;
    entries_ = lists_.entries +
               (token * lists_.heads + min(tile.key_head, lists_.heads - 1)) * lists_.count;
    if (!attention.is_paged()) {
      visible = attention.visibility(tile.element).keys_of_live(tile.token);
      return;
    }
    const Offsets& offsets = attention.query_offsets;
    const int index = offsets.values ? offsets.sequence_of(tile.element, tile.token) : 0;
    const Span span = attention.span_at(tile.element, index);
    const int row = tile.token - span.first_query;
    has_sequence = 0 <= row && row < span.queries;
    visible = has_sequence ? span.visibility(attention.window).keys_of(row) : Range{};
    position = span.keys - span.queries + row;
    table_ = pages_.table +
             (int64_t{tile.element} * attention.sequences.value() + index) * pages_.table_width;
  }

  // Loads the entry of a position. Those outside `positions` list nothing.
  FMHA_HOST_DEVICE int entry_at(int at, Range positions) const {
    return positions.contains(at) ? entries_[lists_.block_size.divmod(at).quotient] : kNone;
  }

  // `kNone` unless the query sees it.
  FMHA_HOST_DEVICE int key_at(int at, int entry) const {
    if (!is_below(entry, lists_.blocks)) return kNone;
    const int key = entry * lists_.block_size.value() + lists_.block_size.divmod(at).remainder;
    return visible.contains(key) ? key : kNone;
  }

  // Where a key is among its head's `StoredRows`, or `kNone` if its page is outside the pool.
  FMHA_HOST_DEVICE int row_of(int key) const {
    if (!table_ || key == kNone) return key;
    return pages_.row_of(0, table_[pages_.size.divmod(key).quotient], key);
  }

  Range visible;
  int position = 0;  // Only with pages, for ALiBi.
  bool has_sequence = true;

 private:
  const KeyLists& lists_;
  const Pages& pages_;
  const int *entries_, *table_ = nullptr;
};

// One head's keys or values, in an array or in a pool.
struct StoredRows {
  int64_t first;  // The index of its row 0 in the whole array.
  int step;

  static FMHA_HOST_DEVICE StoredRows of(const ForwardProblem& problem, const BatchSharing& sharing,
                                        int element, int key_head) {
    const int own = sharing.element_for(element);
    if (problem.is_paged()) return {problem.pages.first_row(own, key_head), 1};
    return {int64_t{own} * problem.keys * problem.key_heads + key_head, problem.key_heads};
  }
};

// Lists as the Hopper kernels read them: the rows of the keys that each query sees, with no gaps,
// and last to first, as `ListWalk` takes them.
struct ResolvedLists {
  struct Header {
    int count;
    int16_t has_sequence, has_bad_page;
  };

  Header* headers;  // [lists]
  int* rows;        // [lists, positions]
  int positions;

  static ResolvedLists of(const SparseProblem& problem) {
    const auto headers = reinterpret_cast<Header*>(problem.resolved);
    return {headers, reinterpret_cast<int*>(headers + problem.list_count()),
            problem.lists.positions()};
  }

  FMHA_HOST_DEVICE int* rows_of(int list) const { return rows + int64_t{list} * positions; }
};

}  // namespace fmha
