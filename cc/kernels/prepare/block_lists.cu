// Makes the block lists of core/mask/block_lists.h, with a warp for each.
#include "arch/warp_search.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

constexpr int kThreads = BlockListParams::kWarps * kWarpSize;
constexpr int kSide = MaskBits::kBlockSide;
constexpr int kHidden = ListedBlock::kUnderRowMasks - 1;

// A `ListedBlock::bits_row`, or `kHidden`. `of_rows` is what the row table makes of the block.
__device__ int bits_row_of(const MaskBits& bits, int mask, int token, int key, BlockKind of_rows) {
  const int entry = bits.entry(mask, token / kSide, key / kSide);
  if (entry <= 0 || of_rows == BlockKind::kHidden) return kHidden;
  if (of_rows == BlockKind::kPartial) return ListedBlock::kUnderRowMasks;
  if (entry < MaskBits::kFirstPartial) return ListedBlock::kInterior;
  // The slower way also takes blocks with fewer rows, and clamps bad entries.
  const int64_t own = int64_t{entry - MaskBits::kFirstPartial} * kSide;
  const int64_t row = int64_t{mask} * bits.word_shape.rows + own;
  const bool is_whole = bits.block_rows == kSide && own + kSide <= bits.word_shape.rows;
  return is_whole && row + kSide <= INT_MAX ? static_cast<int>(row) : ListedBlock::kUnderRowMasks;
}

// Appends those of `blocks` that `keeps`, in order, and returns the list's new length.
template <class BitsRow, class Keeps>
__device__ int append(ListedBlock* list, int count, Range blocks, BitsRow bits_row_at,
                      Keeps keeps) {
  constexpr int kInFlight = 4;
  for (int first = blocks.begin; first < blocks.end; first += kInFlight * kWarpSize) {
    ListedBlock found[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const int block = first + index * kWarpSize + lane_index();
      found[index] = {block, bits_row_at(min(block, blocks.end - 1))};
    }
#pragma unroll
    for (const ListedBlock& own : found) {
      const bool is_kept = own.block < blocks.end && own.bits_row != kHidden && keeps(own.bits_row);
      const uint32_t kept = __ballot_sync(kAllLanes, is_kept);
      if (is_kept) list[count + __popc(kept & low_bits(lane_index()))] = own;
      count += __popc(kept);
    }
  }
  return count;
}

__device__ ListHeader list_keys(const ForwardProblem& problem, int element, int mask, int tile,
                                ListedBlock* list) {
  const Visibility visibility = problem.visibility(element);
  const RowInfo* const rows = problem.options.rows + int64_t{element} * problem.queries;
  const Range tokens = visibility.live_part({tile * kSide, (tile + 1) * kSide});
  const auto bounds_of = [&](int interval) {
    return key_bounds_of(rows, tokens, interval, visibility.live_keys());
  };
  const KeyBounds own = bounds_of(kOwnKeys), global = bounds_of(kGlobalKeys);
  KeyBounds hull;
  hull.add(own.any, false), hull.add(global.any, false);
  const Range blocks = {hull.any.begin / kSide, ceil_div(hull.any.end, kSide)};
  const auto bits_row_at = [&](int block) {
    const int key = block * kSide;
    return bits_row_of(
        problem.options.mask, mask, tokens.begin, key,
        max(own.block_kind({key, key + kSide}), global.block_kind({key, key + kSide})));
  };
  const auto is_interior = [](int bits_row) { return bits_row == ListedBlock::kInterior; };
  const int interior = append(list, 0, blocks, bits_row_at, is_interior);
  return {append(list, interior, blocks, bits_row_at, [&](int row) { return !is_interior(row); }),
          interior};
}

__device__ void reverse(ListedBlock* list, int count) {
  for (int index = lane_index(); index < count / 2; index += kWarpSize) {
    const ListedBlock low = list[index];
    list[index] = list[count - 1 - index], list[count - 1 - index] = low;
  }
}

// A tile goes from its list's end. Tiles should reach an M block at about the same time, so that
// its Q, dO and dq_accum stay in L2. Causal ones do if all start at the last block. Under a
// two-sided window, a later tile must start with the blocks that earlier ones are just reaching.
__device__ ListHeader list_queries(const BlockListParams& params, int element, int mask, int tile,
                                   ListedBlock* list) {
  const BlockBounds& bounds = params.block_bounds;
  const auto bits_row_at = [&](int block) {
    const int key = tile * kSide;
    const MBlockBounds& own = bounds.blocks[int64_t{element} * bounds.query_blocks + block];
    return bits_row_of(params.problem.options.mask, mask, block * params.block_m, key,
                       own.block_kind({key, key + kSide}));
  };
  const Range blocks = bounds.hulls[int64_t{element} * bounds.key_tiles + tile].blocks();
  const int count = append(list, 0, blocks, bits_row_at, [](int) { return true; });
  __syncwarp();
  const ForwardProblem& problem = params.problem;
  const int diagonal = (tile * kSide + problem.queries - problem.keys) / params.block_m;
  // Tiles that wait for each other's dQ must all go one way.
  const bool is_two_sided = count > 0 && list[0].block < diagonal && !problem.reproducible;
  if (any_lane(is_two_sided)) reverse(list, count);
  return {count, 0};
}

__global__ void __launch_bounds__(kThreads, 4)
    block_lists(const __grid_constant__ BlockListParams params) {
  const ForwardProblem& problem = params.problem;
  const BlockLists& lists = problem.options.lists;
  const int index = blockIdx.x * BlockListParams::kWarps + warp_index();
  if (index >= params.count) return;
  const int tile = index % lists.shape.rows, head = index / lists.shape.rows;
  const int key_head = head / lists.shape.group_heads, in_group = head % lists.shape.group_heads;
  if (lists.sharers.at(key_head) > 0) return;
  const int element = key_head / problem.key_heads;
  const int mask = problem.options.mask.masks_of(key_head, in_group, 1).first;
  ListedBlock* const list = lists.of(key_head, in_group, tile);
  const ListHeader header = params.block_bounds.exist()
                                ? list_queries(params, element, mask, tile, list)
                                : list_keys(problem, element, mask, tile, list);
  if (lane_index() == 0) BlockLists::header_of(list) = header;
}

}  // namespace

KernelImage block_lists_image() { return image_of(&block_lists, kThreads); }

}  // namespace fmha::prepare
