// dK and dV where lists name blocks of keys, for every GPU.
//
// A CTA keeps the gradients of 64 keys in registers, and gathers the queries that list them. That
// spares an atomic add for every pair. Each CTA takes as many of the sorted pairs as any other, so
// a block that all queries list holds nothing up.
#include "arch/cp_async.cuh"
#include "core/fragment_layout.h"
#include "kernels/sparse/dkv_accum.cuh"
#include "kernels/sparse/logits.cuh"
#include "kernels/sparse/slice.cuh"

namespace fmha::sparse {
namespace {

template <int kSlices>
struct DkvStorage {
  static constexpr int kStepRows = 32 / kSlices, kStages = kSlices == 1 ? 3 : 2;

  SmemTile<kDkvTileKeys, kSlices * kSliceColumns> keys, values;
  SmemTile<kStepRows, kSlices * kSliceColumns> queries[kStages], douts[kStages];
  RowStatistics statistics[kStages][kStepRows];
  Range visible[kStages][kStepRows];
  int blocks[kMaxChunkPairs], tokens[kMaxChunkPairs];
};

template <class Element, int kSlices>
class DkvChunk {
 public:
  using Storage = DkvStorage<kSlices>;

  FMHA_DEVICE DkvChunk(const DkvParams& params, Storage& shared)
      : params_(params),
        problem_(params.problem),
        attention_(params.problem.forward.attention),
        shared_(shared) {
    const auto [of_slices, slice] = params.slices.divmod(blockIdx.x);
    const auto [of_tiles, block_tile] = params.block_tiles.divmod(of_slices);
    const auto [head, chunk] = params.chunks.divmod(of_tiles);
    slice_ = slice, block_tile_ = block_tile;
    element_ = head / attention_.key_heads, key_head_ = head % attention_.key_heads;
    visibility_ = attention_.visibility(element_);
    const PairsByBlock& pairs = problem_.pairs;
    const int64_t first = int64_t{head} * pairs.count + chunk * params.chunk_pairs;
    pairs_ = min(params.chunk_pairs, pairs.count - chunk * params.chunk_pairs);
    for (int pair = threadIdx.x; pair < pairs_; pair += kWarpgroupThreads) {
      shared.blocks[pair] = pairs.blocks[first + pair];
      shared.tokens[pair] = pairs.tokens[first + pair];
    }
    __syncthreads();
  }

  FMHA_DEVICE void run() {
    const KeyLists& lists = problem_.forward.lists;
    for (int begin = 0, end; begin < pairs_; begin = end) {
      const int block = shared_.blocks[begin];
      if (!is_below(block, lists.blocks)) return;
      end = end_of_run(begin);
      const int first = block * lists.block_size.value();
      keys_ = Range{first + block_tile_ * kDkvTileKeys, first + (block_tile_ + 1) * kDkvTileKeys}
                  .within({first, min(first + lists.block_size.value(), visibility_.key_length)});
      if (!keys_.empty()) run_block({begin * attention_.group_heads, end * attention_.group_heads});
    }
  }

 private:
  static constexpr int kStepRows = Storage::kStepRows, kStages = Storage::kStages;
  using Scores = Fragment<kStepRows>;
  using Packed = PackedFragment<Element, kStepRows>;

  FMHA_DEVICE int end_of_run(int begin) const {
    int last = begin, end = pairs_;
    while (end - last > 1) {
      const int middle = (last + end) / 2;
      (shared_.blocks[middle] == shared_.blocks[begin] ? last : end) = middle;
    }
    return end;
  }

  // `rows` count through the chunk's pairs and their heads.
  FMHA_DEVICE void run_block(Range rows) {
    load_keys(shared_.keys, attention_.key, attention_.head_size, attention_.key_batch);
    load_keys(shared_.values, attention_.value, attention_.value_size, attention_.value_batch);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage)
      load_rows(stage, {rows.begin + stage * kStepRows, rows.end});
    Fragment<kSliceColumns> dk = {}, dv = {};
    const Logits logits = Logits::of(problem_, element_);
    const int first_key = keys_.begin + warp_index() * kWarpRows;
    int keys[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) keys[row] = first_key + row_in_warp(row);

#pragma unroll 1
    for (int stage = 0; !rows.empty(); rows.begin += kStepRows, stage = (stage + 1) % kStages) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      load_rows((stage + kStages - 1) % kStages,
                {rows.begin + (kStages - 1) * kStepRows, rows.end});
      if (first_key >= keys_.end) continue;
      Scores scores = product(shared_.keys, shared_.queries[stage], attention_.head_size);
      Scores dp = product(shared_.values, shared_.douts[stage], attention_.value_size);
      logits.reduce(scores);
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const int column = column_of_slot(slot, quad_lane());
        const RowStatistics statistics = shared_.statistics[stage][column];
        const Range visible = shared_.visible[stage][column];
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          logits.differentiate(visible.contains(keys[row]), statistics, scores.at(row, slot),
                               dp.at(row, slot));
        }
      }
      Packed probs, ds;
      probs.round_from(scores), ds.round_from(dp);
      const int column = slice_ * kSliceColumns;
      add_weighted_rows(dv, probs, shared_.douts[stage], attention_.value_size, column);
      add_weighted_rows(dk, ds, shared_.queries[stage], attention_.head_size, column);
    }
    cp_async_wait<0>();
    __syncthreads();

#pragma unroll
    for (int& key : keys) key = key < keys_.end ? key : -1;
    const float scale = attention_.scales.at(element_);
    dk.scale_rows({scale, scale});
    add_to_accum(dk, keys, DkvRows::kDk, attention_.head_size);
    add_to_accum(dv, keys, DkvRows::kDv, attention_.value_size);
  }

  template <class Tile>
  FMHA_DEVICE void load_keys(Tile& target, const void* array, int size,
                             const BatchSharing& sharing) const {
    const StoredRows rows = StoredRows::of(attention_, sharing, element_, key_head_);
    cp_async_rows(target, RowSource::of(array, 2 * size, rows.first, rows.step), [&](int index) {
      const int key = keys_.begin + copied_row(index);
      return key < keys_.end ? key : -1;
    });
  }

  // A query that sees none of the keys may hold NaN, and is loaded as zeros.
  FMHA_DEVICE void load_rows(int stage, Range rows) const {
    const int64_t first = attention_.row_index(element_, 0, key_head_ * attention_.group_heads);
    int own[kStepRows / kRowsCopiedAtOnce];
#pragma unroll
    for (int index = 0; index < kStepRows / kRowsCopiedAtOnce; ++index) {
      const int row = copied_row(index);
      const auto [pair, head] = params_.group_heads.divmod(rows.begin + row);
      const int token = rows.begin + row < rows.end ? shared_.tokens[pair] : -1;
      const Range visible = visibility_.keys_of_live(token).within(keys_);
      own[index] = visible.empty() ? -1 : token * attention_.query_heads + head;
      if (threadIdx.x % 8 != 0) continue;
      shared_.visible[stage][row] = visible;
      cp_async(&shared_.statistics[stage][row], problem_.statistics + first + own[index],
               own[index] >= 0);
    }
    const auto row_of = [&](int index) { return own[index]; };
    cp_async_rows(shared_.queries[stage],
                  RowSource::of(attention_.query, 2 * attention_.head_size, first, 1), row_of);
    cp_async_rows(shared_.douts[stage],
                  RowSource::of(problem_.dout, 2 * attention_.value_size, first, 1), row_of);
    cp_async_commit();
  }

  // The warp's keys times the step's rows. The terms are added as a team adds them, since large
  // logits must come out as they did in the forward pass.
  template <class Keys, class Rows>
  static FMHA_DEVICE Scores product(const Keys& keys, const Rows& rows, int size) {
    using Atom = SmemTile<kStepRows, SwizzleAtom::kColumns>;
    Scores sums[kSlices][1] = {};
#pragma unroll
    for (int atom = 0; atom < Rows::kAtoms; ++atom) {
      if (atom > 0 && atom * Atom::kColumns >= size) break;
      gemm_k_major_shallow<Element, Atom::kColumns>(
          sums[atom * Atom::kColumns / kSliceColumns],
          left_rows(keys, threadIdx.x / kWarpSize * kWarpRows, atom),
          reinterpret_cast<const Atom*>(&rows)[atom]);
    }
#pragma unroll
    for (int index = 0; index < (kSlices - 1) * kStepRows / 2; ++index)
      sums[0][0].values[index] += sums[kSlices - 1][0].values[index];
    return sums[0][0];
  }

  FMHA_DEVICE void add_to_accum(const Fragment<kSliceColumns>& acc, const int (&keys)[kLaneRows],
                                DkvRows::Part part, int size) const {
    DkvRows rows(problem_, element_, key_head_, keys, part);
#pragma unroll
    for (int column = 0; column < kSliceColumns; column += 16) {
      if (slice_ * kSliceColumns + column < size)
        rows.add(slice_ * kSliceColumns + column, acc.values + column / 2);
    }
    rows.finish();
  }

  const DkvParams& params_;
  const SparseBackwardProblem& problem_;
  const ForwardProblem& attention_;
  Storage& shared_;
  int element_, key_head_, block_tile_, slice_, pairs_;
  Visibility visibility_;
  Range keys_;
};

template <class Element, int kSlices>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    sparse_dkv(const __grid_constant__ DkvParams params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  DkvChunk<Element, kSlices>(params, *reinterpret_cast<DkvStorage<kSlices>*>(shared_bytes)).run();
}

template <int kSlices>
KernelImage image_for(DataType type) {
  static_assert(sizeof(DkvStorage<kSlices>) <= kPortableSharedBytes);
  return image_of(
      type == DataType::kFloat16 ? sparse_dkv<Float16, kSlices> : sparse_dkv<Bfloat16, kSlices>,
      kWarpgroupThreads, sizeof(DkvStorage<kSlices>));
}

}  // namespace

KernelImage dkv_image(DataType type, int slices) {
  return slices == 1 ? image_for<1>(type) : image_for<2>(type);
}

}  // namespace fmha::sparse
