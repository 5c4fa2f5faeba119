// The producer warps of the decode kernel. Each gathers its rows of every stage with cp.async,
// which takes any page size and layout. Dead keys, and those on a page outside the pool, become
// zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/dependent_launch.cuh"
#include "kernels/decode/config.cuh"

namespace fmha::decode {

template <class Config>
class Producer {
 public:
  FMHA_DEVICE Producer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), problem_(params.problem), shared_(shared), warp_(warp) {}

  FMHA_DEVICE void run() {
    DecodeWalk walk(problem_, shared_.schedule, blockIdx.x, shared_.start);
    typename Config::State state;
    bool must_wait = params_.step.appends();
    for (PipelineState<Config::kSplitSlots> slot;; slot.advance()) {
      const DecodeSplit split = walk.next([&](int first) { return next_busy(first); });
      if (warp_ == 0 && lane_index() == 0)
        shared_.splits[slot.stage()] = split, shared_.announced[slot.stage()].arrive();
      __syncwarp();
      if (split.count == 0) break;
      find_sources(split);
#pragma unroll 1
      for (int step = split.steps.begin; step < split.steps.end; ++step, state.advance()) {
        const bool has_bad_page = find_rows(split, step);
        if (must_wait) {
          // Any key may be a new one, since sequences can share pages. L2 stays coherent, though.
          prefetch_rows();
          wait_for_prior_kernel();
          must_wait = false;
        }
        shared_.empty[state.stage()].wait(state.phase() ^ 1);
        copy_rows(shared_.stages[state.stage()]);
        if constexpr (Config::kIs8Bit) copy_scales(state.stage());
        Mbarrier& full = shared_.full[state.stage()];
        full.arrive_after_copies();
        if (lane_index() == 0)
          shared_.has_bad_page[state.stage()][warp_] = has_bad_page, full.arrive();
      }
    }
    cp_async_commit(), cp_async_wait<0>();
  }

 private:
  using Stage = typename Config::Stage;
  static constexpr int kOwnRows = Stage::kRows / Config::kProducerWarps;
  static constexpr int kLaneRows = ceil_div(kOwnRows, kWarpSize);
  // Eight lanes copy a row of a swizzle atom, so that each instruction asks for whole cache lines.
  static constexpr int kRowLanes = Stage::kRowChunks, kRowsAtOnce = kWarpSize / kRowLanes;

  FMHA_DEVICE int key_bytes() const { return problem_.head_size * Config::kElementBytes; }
  FMHA_DEVICE int value_bytes() const { return problem_.value_size * Config::kElementBytes; }

  // Of the stage. Small stages have fewer rows than lanes.
  FMHA_DEVICE int own_row(int index) const {
    return warp_ * kOwnRows + (index * kWarpSize + lane_index()) % kOwnRows;
  }

  FMHA_DEVICE int next_busy(int first) const {
    for (;; first += kWarpSize) {
      const int own = first + lane_index();
      const bool is_busy =
          own < problem_.sequence_count() && !DecodeSequence::of(problem_, own).keys.empty();
      if (const uint32_t busy = __ballot_sync(kAllLanes, is_busy)) return first + __ffs(busy) - 1;
    }
  }

  FMHA_DEVICE void find_sources(const DecodeSplit& split) {
    const int element = split.element;
    first_key_row_ =
        problem_.pages.first_row(problem_.key_batch.element_for(element), split.first_head);
    first_value_row_ =
        problem_.pages.first_row(problem_.value_batch.element_for(element), split.first_head);
  }

  // Returns whether a live key lies outside the pool.
  FMHA_DEVICE bool find_rows(const DecodeSplit& split, int step) {
    const Pages& pages = problem_.pages;
    const int head_bits = shared_.schedule.head_bits, step_keys = Stage::kRows >> head_bits;
    bool is_bad = false;
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      const int head = (own_row(index) << head_bits) / Stage::kRows;
      const int key = split.work.keys.begin + (step - head) * step_keys + own_row(index);
      const int row = pages.row_of(head * pages.head_rows,
                                   pages.page_of(split.sequence, key, split.work.keys), key);
      const bool is_live = key < split.work.keys.end;
      rows_[index] = is_live ? row : Pages::kNone;
      is_bad |= is_live && row == Pages::kNone;
    }
    return any_lane(is_bad);
  }

  // Calls `visit(offset, source, exists)` for every `kStride` bytes of a stage's row, from `first`
  // on.
  template <int kStride, class Visit>
  FMHA_DEVICE void for_each_source(int row, int first, Visit visit) const {
    const auto start = [&](const void* pool, int first_row, int bytes) {
      return fused_row_address(static_cast<const char*>(pool) + first, first_row + row, bytes);
    };
    const char* const key = start(problem_.key, first_key_row_, key_bytes());
    const char* const value = start(problem_.value, first_value_row_, value_bytes());
    constexpr int kOffset = Config::kValueOffset;
#pragma unroll
    for (int offset = 0; offset < Config::kRowBytes; offset += kStride) {
      const bool is_value = !Config::kIsMla && offset + (kOffset % kStride ? first : 0) >= kOffset;
      const int bytes = is_value ? kOffset + value_bytes() : key_bytes();
      visit(offset, (is_value ? value - kOffset : key) + offset,
            row >= 0 && first + offset < bytes);
    }
  }

  FMHA_DEVICE void prefetch_rows() const {
#pragma unroll
    for (const int row : rows_) {
      for_each_source<64>(row, 0, [](int, const char* source, bool exists) {
        if (exists) prefetch_line(source);
      });
    }
  }

  FMHA_DEVICE void copy_rows(Stage& stage) const {
    const int first_row = lane_index() / kRowLanes, chunk = lane_index() % kRowLanes;
#pragma unroll
    for (int group = 0; group < kOwnRows; group += kRowsAtOnce) {
      const int row =
          __shfl_sync(kAllLanes, rows_[group / kWarpSize], group % kWarpSize + first_row);
      uint4* const target =
          &stage.chunks[0][warp_ * kOwnRows + group + first_row][chunk ^ (group + first_row) % 8];
      for_each_source<SwizzleAtom::kRowBytes>(
          row, chunk * sizeof(uint4), [&](int offset, const char* source, bool exists) {
            copy(target + offset / sizeof(uint4) * Stage::kRows, source, exists);
          });
    }
  }

  FMHA_DEVICE void copy(void* target, const void* source, bool is_read) const {
    uint64_t policy = params_.tune[1] == 1 ? 0x12F0000000000000 : 0x1000000000000000;
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B "
        "[%0], [%1], 16, p, %3;}" ::"r"(cute::cast_smem_ptr_to_uint(target)),
        "l"(source), "r"(int{is_read}), "l"(policy)
        : "memory");
  }

  FMHA_DEVICE void copy_scales(int stage) const {
    const auto copy = [&](float* target, const BlockScales& scales, int first_row) {
      if (!scales.is_by_row) return;
#pragma unroll
      for (int index = 0; index < kLaneRows; ++index)
        cp_async_float(target[own_row(index)], scales.values + first_row + rows_[index],
                       rows_[index] >= 0);
    };
    static_assert(kOwnRows >= kWarpSize / 2);
    if (lane_index() >= kOwnRows) return;
    copy(shared_.key_scales[stage], problem_.key_scales, first_key_row_);
    copy(shared_.value_scales[stage], problem_.value_scales, first_value_row_);
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
  const int warp_;
  int first_key_row_, first_value_row_;  // Of the tile's first head.
  int rows_[kLaneRows];                  // From those on.
};

}  // namespace fmha::decode
