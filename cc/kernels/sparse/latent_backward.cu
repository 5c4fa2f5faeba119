// The backward pass over lists of wide latents, on Hopper.
//
// A CTA has 64 heads of one token, and two warpgroups. For each block of 64 keys:
//
//   1. Each computes S and dP for half of the keys, and writes its P and dS to shared memory.
//   2. Each adds to half of dQ's columns, which stay in its registers.
//   3. Each computes half of the columns of scale * dS^T Q + P^T dO, and adds them to global
//   memory.
//
// Q and dO leave room for one block of latents. The next is gathered during step 3, whose atomic
// adds bound the kernel.
#include "arch/wgmma.cuh"
#include "core/fragment_layout.h"
#include "kernels/sparse/dkv_accum.cuh"
#include "kernels/sparse/epilogue.cuh"
#include "kernels/sparse/row_gather.cuh"

namespace fmha::sparse {
namespace {

constexpr int kWarps = 2 * kWarpgroupWarps, kGatherRows = kLatentKeys / kWarps;
constexpr int kAtomColumns = SwizzleAtom::kColumns;
// The last swizzle atom is no part of a value, and cannot be halved.
constexpr int kLastAtom = kLatentValueColumns / kAtomColumns, kOwnAtoms = kLastAtom / 2;

struct SharedStorage {
  SmemTile<kLatentHeads, kLatentColumns> query, latents;
  SmemTile<kLatentHeads, kLatentValueColumns> dout;
  SmemTile<kLatentHeads, kLatentKeys> probs, ds;
};

template <class Element>
class BackwardTile {
 public:
  FMHA_DEVICE BackwardTile(const BackwardParams& params, SharedStorage& shared)
      : problem_(params.problem),
        attention_(params.problem.forward.attention),
        shared_(shared),
        tile_(params.scheduler.tile_at(blockIdx.x)),
        warp_(warp_index()),
        list_(params.resolved.rows_of(tile_.list)),
        count_(params.resolved.headers[tile_.list].count) {}

  FMHA_DEVICE void run() {
    if (count_ > 0) {
      const int first = warp_ * kGatherRows;
      gather_heads<kGatherRows>(shared_.query, first, attention_.query, attention_.head_size,
                                attention_, tile_);
      gather_heads<kGatherRows>(shared_.dout, first, problem_.dout, attention_.value_size,
                                attention_, tile_);
      gather(key_at(first + lane_index() % kGatherRows));
    }
#pragma unroll 1
    for (int first = 0; first < count_; first += kLatentKeys) {
      const int next =
          key_at(first + kLatentKeys + warp_ * kGatherRows + lane_index() % kGatherRows);
      const int keys[] = {key_at(first + own_row(0)), key_at(first + own_row(1))};
      cp_async_wait<0>();
      publish();
      compute_ds(count_ - first);
      publish();
      add_to_dq();
      __syncthreads();
      if (first + kLatentKeys < count_) gather(next);
      add_to_latents(keys, first / kLatentKeys % 2 == warpgroup());
    }
    const int first_row = warp_ % kWarpgroupWarps * kWarpRows;
    store_dq<Element>(problem_, tile_, dq_, first_row, warpgroup() * kOwnAtoms * kAtomColumns);
    if (warpgroup() == 0)
      store_dq<Element>(problem_, tile_, last_dq_, first_row, kLatentValueColumns);
  }

 private:
  static constexpr int kOwnKeys = kLatentKeys / 2;

  FMHA_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
  FMHA_DEVICE int own_row(int row) const {
    return warp_ % kWarpgroupWarps * kWarpRows + row_in_warp(row);
  }
  FMHA_DEVICE int key_at(int position) const { return position < count_ ? list_[position] : -1; }

  static FMHA_DEVICE void publish() { fence_proxy_async(), __syncthreads(); }

  FMHA_DEVICE void gather(int key) const {
    const StoredRows rows =
        StoredRows::of(attention_, attention_.key_batch, tile_.element, tile_.key_head);
    RowGather<kGatherRows>(attention_.key, attention_.head_size, rows)
        .copy(shared_.latents, warp_ * kGatherRows, key);
    cp_async_commit();
  }

  // `left` keys remain from this block on.
  FMHA_DEVICE void compute_ds(int left) const {
    Fragment<kOwnKeys> scores, dp;
    // Or each step's descriptors would hold registers through the whole loop.
    const int zero = opaque(0);
    const auto latents = wgmma::k_major(&shared_.latents, zero, 0, warpgroup() * kOwnKeys);
    wgmma::gemm_ss<Element>(scores.values, wgmma::k_major(&shared_.query, zero), latents);
    wgmma::gemm_ss<Element>(dp.values, wgmma::k_major(&shared_.dout, zero), latents);
    const RowStatistics statistics[] = {statistics_of(problem_, tile_, own_row(0) + zero),
                                        statistics_of(problem_, tile_, own_row(1) + zero)};
    const Logits logits = Logits::of(problem_, tile_.element);
    wgmma::wait<0>(scores.values, dp.values);
    logits.reduce(scores);
    const int slots = slots_before(left - warpgroup() * kOwnKeys, quad_lane());
#pragma unroll
    for (int index = 0; index < kOwnKeys / 2; ++index) {
      const int row = index % kLaneRows, slot = index / kLaneRows;
      logits.differentiate(slot < slots, statistics[row], scores.at(row, slot), dp.at(row, slot));
    }
    write(shared_.probs, scores), write(shared_.ds, dp);
  }

  template <class Tile>
  FMHA_DEVICE void write(Tile& target, const Fragment<kOwnKeys>& source) const {
    PackedFragment<Element, kOwnKeys> packed;
    packed.round_from(source);
    const uint32_t lane = opaque(lane_index());
    const LanePlace place(target, warp_ % kWarpgroupWarps * kWarpRows + lane % 16,
                          warpgroup() * kOwnKeys + lane / 16 * 8);
#pragma unroll
    for (int column = 0; column < kOwnKeys; column += 16)
      stmatrix(place.plus(0, column), reinterpret_cast<uint32_t (&)[4]>(packed.words[column / 4]));
  }

  FMHA_DEVICE void add_to_dq() {
    const int zero = opaque(0);
    const auto ds = wgmma::k_major(&shared_.ds, zero);
    wgmma::fence_operands(dq_.values), wgmma::fence_operands(last_dq_.values);
    wgmma::gemm_ss<Element>(dq_.values, ds,
                            wgmma::mn_major(&shared_.latents, zero, warpgroup() * kOwnAtoms), true);
    wgmma::gemm_ss<Element>(last_dq_.values, ds, wgmma::mn_major(&shared_.latents, zero, kLastAtom),
                            true);
    wgmma::wait<0>(dq_.values, last_dq_.values);
  }

  FMHA_DEVICE void add_to_latents(const int (&keys)[kLaneRows], bool has_last_atom) const {
    DkvRows rows(problem_, tile_.element, tile_.key_head, keys, DkvRows::kDk);
    const float scale = attention_.scales.at(tile_.element);
#pragma unroll 1
    for (int index = 0; index < kOwnAtoms + has_last_atom; ++index) {
      const bool is_last = index == kOwnAtoms;
      const int atom = is_last ? kLastAtom : warpgroup() * kOwnAtoms + index;
      if (atom * kAtomColumns >= attention_.head_size) break;
      Fragment<kAtomColumns> terms;
      const int zero = opaque(0);
      wgmma::gemm_ss<Element>(terms.values, wgmma::mn_major(&shared_.ds, zero),
                              wgmma::mn_major(&shared_.query, zero, atom));
      wgmma::wait<0>(terms.values);
      terms.scale_rows({scale, scale});
      if (!is_last) {
        wgmma::fence_operands(terms.values);
        wgmma::gemm_ss<Element>(terms.values, wgmma::mn_major(&shared_.probs, zero),
                                wgmma::mn_major(&shared_.dout, zero, atom), true);
        wgmma::wait<0>(terms.values);
      }
#pragma unroll
      for (int column = 0; column < kAtomColumns; column += 16) {
        if (atom * kAtomColumns + column < attention_.head_size)
          rows.add(atom * kAtomColumns + column, terms.values + column / 2);
      }
      __syncwarp();
    }
    rows.finish();
  }

  const SparseBackwardProblem& problem_;
  const ForwardProblem& attention_;
  SharedStorage& shared_;
  const SparseTile tile_;
  const int warp_;
  const int* const list_;
  const int count_;
  Fragment<kOwnAtoms * kAtomColumns> dq_ = {};
  Fragment<kAtomColumns> last_dq_ = {};
};

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    latent_backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  BackwardTile<Element>(params, *reinterpret_cast<SharedStorage*>(shared_bytes)).run();
}

}  // namespace

KernelImage latent_backward_image(DataType type) {
  return image_of(type == DataType::kFloat16 ? latent_backward<Float16> : latent_backward<Bfloat16>,
                  kWarps * kWarpSize, sizeof(SharedStorage));
}

}  // namespace fmha::sparse
