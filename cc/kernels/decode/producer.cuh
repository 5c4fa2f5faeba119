// The producer warps of the decode kernel. Each gathers its rows of every stage with cp.async,
// which takes any page size and layout. Dead keys, and those on a page outside the pool, become
// zeros.
#pragma once

#include "arch/block_scan.cuh"
#include "arch/cp_async.cuh"
#include "arch/dependent_launch.cuh"
#include "kernels/decode/config.cuh"

namespace fmha::decode {

template <class Config>
class Producer {
 public:
  FMHA_DEVICE Producer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        warp_(warp),
        walk_(params.problem, shared.schedule, blockIdx.x, shared.start) {}

  // The page table is read a step ahead, or its entries would queue behind the step's copies.
  FMHA_DEVICE void run() {
    typename Config::State state;
    bool has_pages = false;
    while (true) {
      const bool has_rows = has_pages;
      bool has_bad_page = false;
      if (has_rows) has_bad_page = find_rows();
      has_pages = look_up_pages();
      if (!has_rows) {
        if (has_pages) continue;
        break;
      }
      // Any key may be a new one, since sequences can share pages.
      if (params_.step.appends()) wait_for_prior_kernel();
      shared_.empty[state.stage()].wait(state.phase() ^ 1);
      copy_rows(shared_.stages[state.stage()]);
      if constexpr (Config::kIs8Bit) copy_scales(state.stage());
      Mbarrier& full = shared_.full[state.stage()];
      full.arrive_after_copies();
      if (lane_index() == 0)
        shared_.has_bad_page[state.stage()][warp_] = has_bad_page, full.arrive();
      state.advance();
      if (!has_pages) break;
    }
    announce({});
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

  FMHA_DEVICE void announce(const DecodeSplit& split) {
    if (warp_ > 0) return;
    if (lane_index() == 0)
      shared_.splits[slot_.stage()] = split, shared_.announced[slot_.stage()].arrive();
    __syncwarp();
    slot_.advance();
  }

  FMHA_DEVICE void enter_next_sequence(int first) {
    const DecodeBatch& batch = params_.batch;
    for (;; first += kWarpSize) {
      const int own = first + lane_index();
      const DecodeSequence work =
          own < batch.sequences.end ? batch.at(problem_, own) : DecodeSequence{};
      if (const uint32_t busy = __ballot_sync(kAllLanes, !work.keys.empty()))
        return walk_.enter(first + __ffs(busy) - 1, from_lane(work, __ffs(busy) - 1));
    }
  }

  // In a stage, each head has a run of rows.
  FMHA_DEVICE int head_of(int index) const {
    return (own_row(index) << shared_.schedule.head_bits) / uint32_t{Stage::kRows};
  }
  FMHA_DEVICE int key_of(int index) const {
    return keys_.begin + (own_row(index) & shared_.schedule.step_keys() - 1);
  }

  // For the next step. Returns false if there is none.
  FMHA_DEVICE bool look_up_pages() {
    keys_.begin += shared_.schedule.step_keys();
    const bool starts_split = keys_.empty();
    if (starts_split) {
      if (!walk_.advance([&](int first) { enter_next_sequence(first); })) return false;
      keys_ = walk_.keys();
    }
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index)
      pages_[index] = problem_.pages.page_of(walk_.sequence(), key_of(index), keys_);
    if (starts_split && warp_ == 0) announce(walk_.describe());
    return true;
  }

  // Of those pages. Returns whether a live key lies outside the pool.
  FMHA_DEVICE bool find_rows() {
    const Pages& pages = problem_.pages;
    if (__builtin_expect(params_.has_several_pools, false)) {
      const int element = problem_.element_of(walk_.sequence());
      first_key_row_ = pages.first_row(problem_.key_batch.element_for(element), 0);
      first_value_row_ = pages.first_row(problem_.value_batch.element_for(element), 0);
    }
    bool is_bad = false;
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      const int row = pages.row_of((walk_.first_head() + head_of(index)) * pages.head_rows,
                                   pages_[index], key_of(index));
      const bool is_live = key_of(index) < keys_.end;
      rows_[index] = is_live ? row : Pages::kNone;
      is_bad |= is_live && row == Pages::kNone;
    }
    return any_lane(is_bad);
  }

  FMHA_DEVICE void copy_rows(Stage& stage) const {
    const int first_row = lane_index() / kRowLanes, chunk = lane_index() % kRowLanes;
    const int first_byte = chunk * sizeof(uint4);
    const char* const keys = row_address(static_cast<const char*>(problem_.key) + first_byte,
                                         first_key_row_, key_bytes());
    const char* const values =
        row_address(static_cast<const char*>(problem_.value) + first_byte - Config::kValueOffset,
                    first_value_row_, value_bytes());
#pragma unroll
    for (int group = 0; group < kOwnRows; group += kRowsAtOnce) {
      const int row =
          __shfl_sync(kAllLanes, rows_[group / kWarpSize], group % kWarpSize + first_row);
      const char* const key = fused_row_address(keys, row, key_bytes());
      const char* const value = fused_row_address(values, row, value_bytes());
#pragma unroll
      for (int atom = 0; atom < Stage::kAtoms; ++atom) {
        const int offset = atom * SwizzleAtom::kRowBytes;
        const bool shares_atoms = Config::kValueOffset % SwizzleAtom::kRowBytes != 0;
        const bool is_value =
            !Config::kIsMla && offset + (shares_atoms ? first_byte : 0) >= Config::kValueOffset;
        const int end = is_value ? Config::kValueOffset + value_bytes() : key_bytes();
        copy_once(&stage.chunks[atom][warp_ * kOwnRows + group + first_row]
                               [chunk ^ (group + first_row) % 8],
                  (is_value ? value : key) + offset, row >= 0 && offset + first_byte < end);
      }
    }
  }

  // What is evicted first leaves L2 to the code, the tables and the rest of the model.
  static FMHA_DEVICE void copy_once(void* target, const void* source, bool is_read) {
    asm volatile(
        "{.reg .pred p; .reg .b64 policy; setp.eq.b32 p, %2, 0;"
        " createpolicy.fractional.L2::evict_first.b64 policy;"
        " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, policy;}" ::"r"(
            cute::cast_smem_ptr_to_uint(target)),
        "l"(source), "r"(int{is_read})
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
  DecodeWalk<typename Config::Schedule> walk_;
  PipelineState<Config::kSplitSlots> slot_;
  Range keys_ = {};  // What is left of the split, from the step whose pages were looked up last.
  int pages_[kLaneRows], rows_[kLaneRows];
  int first_key_row_ = 0, first_value_row_ = 0;  // Of the pools among those that vmap stacked.
};

}  // namespace fmha::decode
