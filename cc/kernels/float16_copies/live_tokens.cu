// Finds a call's `LiveTokens`. A warp has 32 queries of one head, and a share of their keys.
//
// Nearly every key is seen by some query that is close to it. So each warp starts there, and then
// looks only at keys that no other warp has marked.
#include "kernels/common/row_masks.cuh"
#include "kernels/float16_copies/instances.h"

namespace fmha::float16_copies {
namespace {

constexpr int kWordBits = LiveTokens::kWordBits;

// By lengths, offsets, the window and one `KeyInterval` of the row table.
FMHA_DEVICE Range keys_in_reach(const ForwardProblem& problem, const QueryRow& query,
                                int interval) {
  const int element = query.element, token = query.token;
  if (token >= problem.queries) return {};
  Range keys = {};
  if (problem.is_dense()) {
    keys = problem.visibility(element).keys_of_live(token);
  } else {
    const Span span = problem.span_at(element, problem.query_offsets.sequence_of(element, token));
    if (span.falls()) return {};
    keys = span.visibility(problem.window).keys_of_live(token - span.first_query);
    keys = keys.from(-span.first_key);
  }
  if (!problem.options.has_row_masks) return interval == kOwnKeys ? keys : Range{};
  return keys.within(
      problem.options.rows[int64_t{element} * problem.queries + token].keys[interval]);
}

// Those of `bits` where the bias is not -inf.
FMHA_DEVICE uint32_t with_bias(const Float16Copies& copies, const QueryRow& query, int first_key,
                               uint32_t bits) {
  const BiasArray& bias = copies.problem.options.bias;
  const float* const values =
      static_cast<const float*>(bias.values) + bias.shape.first_of(query.batch_head);
  const auto at = [&](int row, int column) {
    return values + bias.shape.row_offset(query.head_in_group, row) +
           bias.chunk_at(column, 0) * bias.kChunkColumns + column % bias.kChunkColumns;
  };
#pragma unroll 2
  for (int bit = 0; bit < kWordBits; bit += 4) {
    if ((bits >> bit & 15) == 0) continue;
    const int key = first_key + bit;
    const float4 four = copies.is_backward
                            ? float4{*at(key, query.token), *at(key + 1, query.token),
                                     *at(key + 2, query.token), *at(key + 3, query.token)}
                            : *reinterpret_cast<const float4*>(at(query.token, key));
    const uint32_t hidden = (four.x == -INFINITY) | (four.y == -INFINITY) << 1 |
                            (four.z == -INFINITY) << 2 | (four.w == -INFINITY) << 3;
    bits &= ~(hidden << bit);
  }
  return bits;
}

class Search {
 public:
  FMHA_DEVICE Search(const Float16Copies& copies, int element, int head, int token)
      : copies_(copies), problem_(copies.problem) {
    const int key_head = head / problem_.group_heads;
    query_ = {element, element * problem_.key_heads + key_head,
              head - key_head * problem_.group_heads, token};
    const auto& operands = copies.operands;
    of_keys_ = operands[Float16Copies::kKey].live.of_head(problem_.key_batch.element_for(element),
                                                          key_head);
    of_values_ = operands[Float16Copies::kValue].live.of_head(
        problem_.value_batch.element_for(element), key_head);
  }

  // Marks keys, and returns a bit for each lane whose query sees one.
  FMHA_DEVICE uint32_t run(int split, int splits) {
#pragma unroll 1
    for (int interval = 0; interval < kIntervalCount; ++interval) {
      reach_ = keys_in_reach(problem_, query_, interval);
      search_share(split, splits);
    }
    return __ballot_sync(kAllLanes, sees_a_key_);
  }

 private:
  FMHA_DEVICE void search_share(int split, int splits) {
    const int begin = __reduce_min_sync(kAllLanes, reach_.empty() ? INT_MAX : reach_.begin);
    const int end = __reduce_max_sync(kAllLanes, reach_.empty() ? 0 : reach_.end);
    if (end <= begin) return;
    const int share = ceil_div(ceil_div(end, kWordBits) - begin / kWordBits, splits);
    const int first = begin / kWordBits + split * share;
    const int last = min(first + share, ceil_div(end, kWordBits));
    const int middle =
        min(first + (query_.token / kWordBits + share - first % share) % share, last);
    search({middle, last});
    search({first, middle});
  }

  FMHA_DEVICE uint32_t unmarked(int word) const {
    return ~(__ldcg(of_keys_ + word) & __ldcg(of_values_ + word));
  }

  FMHA_DEVICE void skip_hidden_blocks(Range& words) const {
    const MaskBits& mask = problem_.options.mask;
    if (!mask.table) return;
    const int index = mask.masks_of(query_.batch_head, query_.head_in_group, 1).first;
    for (int steps = 0; steps == 0 && !words.empty();) {
      const int block = words.begin / mask.kBlockWords;
      const int entry = mask.entry(index, query_.token / mask.kBlockSide, block + lane_index());
      steps = __ffs(__ballot_sync(kAllLanes, entry > 0));
      words.begin = max(words.begin, (block + (steps ? steps - 1 : kWarpSize)) * mask.kBlockWords);
    }
  }

  // Each lane rules out a word, and then all lanes look at the first that is left.
  FMHA_DEVICE void search(Range words) {
    while (skip_hidden_blocks(words), !words.empty()) {
      const int word = words.begin + lane_index();
      const bool has_blind_query = any_lane(!sees_a_key_ && !reach_.empty());
      const bool is_open = word < words.end && (has_blind_query || unmarked(word));
      const int steps = __ffs(__ballot_sync(kAllLanes, is_open));
      words.begin += steps > 0 ? steps : kWarpSize;
      if (steps > 0) look_at(words.begin - 1);
    }
  }

  FMHA_DEVICE void look_at(int word) {
    const ScoreOptions& options = problem_.options;
    const int first_key = word * kWordBits;
    const uint32_t wanted = unmarked(word);
    uint32_t bits = range_bits(reach_.from(first_key)) & (sees_a_key_ ? wanted : ~0u);
    if (bits && options.has_row_masks) bits = unmasked_keys(problem_, query_, first_key, bits);
    if (bits && options.bias.values) bits = with_bias(copies_, query_, first_key, bits);
    sees_a_key_ |= bits != 0;
    const uint32_t found = __reduce_or_sync(kAllLanes, bits & wanted);
    if (found && lane_index() < 2) atomicOr((lane_index() ? of_values_ : of_keys_) + word, found);
    __syncwarp();
  }

  const Float16Copies& copies_;
  const ForwardProblem& problem_;
  Range reach_;
  QueryRow query_;
  uint32_t *of_keys_, *of_values_;
  bool sees_a_key_ = false;
};

__global__ void __launch_bounds__(Params::kWarps* kWarpSize, 8)
    find_live_tokens(const __grid_constant__ LiveTokenParams params) {
  const LiveTokens& queries = params.copies.operands[Float16Copies::kQuery].live;
  const int warp = blockIdx.x * Params::kWarps + warp_index();
  if (warp >= params.warps) return;
  const auto [group, split] = params.splits.divmod(warp);
  const int word = group % queries.head_words, batch_head = group / queries.head_words;
  Search search(params.copies, batch_head / queries.heads, batch_head % queries.heads,
                word * kWordBits + lane_index());
  const uint32_t live = search.run(split, params.splits.value());
  if (live && lane_index() == 0) atomicOr(queries.words + group, live);
}

}  // namespace

KernelImage live_tokens_image() { return image_of(&find_live_tokens, Params::kWarps * kWarpSize); }

}  // namespace fmha::float16_copies
