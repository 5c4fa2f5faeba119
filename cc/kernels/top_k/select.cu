// Selects each row's best keys from their ranks. A radix select finds the cut, and one more pass
// writes the keys in order. Only counts are added atomically, so the result never varies.
#include "arch/block_scan.cuh"
#include "kernels/top_k/group.cuh"

namespace fmha::top_k {
namespace {

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kLoads = 4, kThreadKeys = 4 * kLoads;  // A thread's, at once.

// A rank's bits from `shift` on decide. Keys above `prefix` are taken, and the first `needed` of
// the `equal` ones that have it.
struct Cut {
  uint32_t prefix;
  int shift, needed, equal;
};

// Calls `visit` with the place and rank of a thread's keys: fours that lie `stride` apart.
template <class Visit>
FMHA_DEVICE void for_each_rank(const uint32_t* ranks, int keys, int first, int stride,
                               Visit visit) {
  uint4 fours[kLoads];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int key = first + load * stride;
    fours[load] = key < keys ? __ldg(reinterpret_cast<const uint4*>(ranks + key)) : uint4{};
  }
  const auto visit_if = [&](auto is_visible) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const uint32_t four[] = {fours[load].x, fours[load].y, fours[load].z, fours[load].w};
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (is_visible(first + load * stride + index)) visit(4 * load + index, four[index]);
      }
    }
  };
  if (first + (kLoads - 1) * stride + 4 <= keys) {
    visit_if([](int) { return true; });
  } else if (first < keys) {
    visit_if([&](int key) { return key < keys; });
  }
}

// Decides on one more digit.
FMHA_DEVICE Cut refined(Cut cut, const uint32_t* ranks, int keys) {
  __shared__ int counts[kBins];
  __shared__ Cut found;
  const int threads = blockDim.x, shift = max(cut.shift - kDigitBits, 0);
  const uint32_t bins = 1 << (cut.shift - shift), first_bin = cut.prefix * bins;
#pragma unroll 1
  for (int bin = threadIdx.x; bin < kBins; bin += threads) counts[bin] = 0;
  __syncthreads();
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < keys; first += kThreadKeys * threads) {
    for_each_rank(ranks, keys, first, 4 * threads, [&](int, uint32_t rank) {
      if (const uint32_t bin = (rank >> shift) - first_bin; bin < bins) atomicAdd(&counts[bin], 1);
    });
  }
  __syncthreads();

  // The first thread has the highest bins.
  const int own_bins = kBins / threads, top = kBins - 1 - threadIdx.x * own_bins;
  int own = 0;
#pragma unroll 1
  for (int bin = top; bin > top - own_bins; --bin) own += counts[bin];
  int needed = cut.needed - (block_inclusive_scan(own).inclusive - own);
  if (0 < needed && needed <= own) {
    int bin = top;
#pragma unroll 1
    for (; counts[bin] < needed; --bin) needed -= counts[bin];
    found = {first_bin + bin, shift, needed, counts[bin]};
  }
  __syncthreads();
  return found;
}

FMHA_DEVICE void write_keys(Cut cut, const uint32_t* ranks, int keys, int k, int* out) {
  int above = 0, equal = 0;  // Among the keys before `start`.
#pragma unroll 1
  for (int start = 0; above + min(equal, cut.needed) < k; start += kThreadKeys * blockDim.x) {
    const int first = start + kThreadKeys * threadIdx.x;
    uint32_t are_above = 0, are_equal = 0;
    for_each_rank(ranks, keys, first, 4, [&](int place, uint32_t rank) {
      if (rank >> cut.shift > cut.prefix) are_above |= 1 << place;
      if (rank >> cut.shift == cut.prefix) are_equal |= 1 << place;
    });
    // One scan sums both counts, in the halves of a word.
    static_assert(kThreadKeys * kMaxCtaThreads < 1 << 15);
    const int own = __popc(are_above) | __popc(are_equal) << 16;
    const Scan<int> scan = block_inclusive_scan(own);
    const int before = scan.inclusive - own;
    int equal_before = equal + (before >> 16);
    int* target = out + above + (before & 0xffff) + min(equal_before, cut.needed);
    uint32_t rest = equal_before < cut.needed ? are_above | are_equal : are_above;
#pragma unroll 1
    for (; rest; rest &= rest - 1) {
      const int place = __ffs(rest) - 1;
      if (are_above >> place & 1 || equal_before++ < cut.needed) *target++ = first + place;
    }
    above += scan.total & 0xffff, equal += scan.total >> 16;
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kMaxCtaThreads)
    top_k_select(const __grid_constant__ Params params) {
  const TopKProblem& problem = params.problem;
  const int row = params.chunk.rows.begin + blockIdx.x;
  const int keys = problem.row_at(row).visible, k = problem.k;
  int* const out = problem.out + int64_t{row} * k;
  if (keys <= k) {
#pragma unroll 1
    for (int key = threadIdx.x; key < k; key += blockDim.x) out[key] = key < keys ? key : -1;
    return;
  }
  const uint32_t* const ranks = scores_of(params, row);
  Cut cut = {0, 32, k, keys};
#pragma unroll 1
  while (cut.shift > 0 && cut.needed < cut.equal) cut = refined(cut, ranks, keys);
  write_keys(cut, ranks, keys, k, out);
}

}  // namespace

KernelImage select_image(int keys) {
  int threads = 2 * kWarpSize;
  while (threads < kMaxCtaThreads && 2 * kThreadKeys * threads < keys) threads *= 2;
  return image_of(&top_k_select, threads);
}

}  // namespace fmha::top_k
