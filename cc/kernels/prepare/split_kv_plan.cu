// Makes the split-KV plan, in one CTA. core/scheduler/split_kv_plan.h says what it holds.
#include "arch/block_scan.cuh"
#include "arch/dependent_launch.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

struct Survey {
  float work;
  int longest, offsets_fall;

  FMHA_DEVICE Survey operator+(const Survey& other) const {
    return {work + other.work, max(longest, other.longest), offsets_fall | other.offsets_fall};
  }
};

// What the entries up to some place in the list add up to.
struct Counts {
  int tiles, parts, split_tokens;

  FMHA_DEVICE Counts operator+(const Counts& other) const {
    return {tiles + other.tiles, parts + other.parts, split_tokens + other.split_tokens};
  }
};

struct Sequence {
  int index;
  Span span;
  SequenceLoad load;
};

// Each thread takes a sequence in each round. Mostly there is one round, and the time is that of a
// single thread's instructions, so the first round's sequence is worked out only once.
class Planner {
 public:
  FMHA_DEVICE explicit Planner(const PlanParams& params)
      : problem_(params.problem), scheduler_(params.scheduler), first_(read_sequence(0)) {}

  FMHA_DEVICE void run() {
    const Survey survey = survey_sequences();
    int split_blocks = max(survey.longest, 1);
    if (!survey.offsets_fall) {
      if (scheduler_.may_split(problem_, survey.work, survey.longest)) {
        split_blocks = choose_split_blocks(survey);
      }
      // Sorting within rounds is enough: with more than one, no single tile takes long.
      for (int first = 0; first < problem_.sequence_count(); first += blockDim.x) {
        list_round(sequence_in(first), split_blocks);
      }
    }
    if (threadIdx.x < PlanEntry::kEndMarks) scheduler_.scratch.entries[entries_ + threadIdx.x] = {};
    if (threadIdx.x == 0) {
      // It decides the order in which the combine kernel adds.
      const int max_splits =
          problem_.reproducible ? FixedSplits::kMaxParts : ceil_div(survey.longest, split_blocks);
      *scheduler_.scratch.header = {counts_.split_tokens, max_splits, survey.offsets_fall};
    }
  }

 private:
  // Neighbours go to different warps, which shares them out evenly for costing candidates.
  FMHA_DEVICE Sequence read_sequence(int round_start) const {
    const int index = round_start + lane_index() * block_warps() + threadIdx.x / kWarpSize;
    if (index >= problem_.sequence_count()) return {};
    const Span span = problem_.span_of(index);
    return {index, span, scheduler_.load_of(problem_, index, span)};
  }

  FMHA_DEVICE Sequence sequence_in(int round_start) const {
    return round_start == 0 ? first_ : read_sequence(round_start);
  }

  FMHA_DEVICE Survey survey_sequences() const {
    Survey survey{};
#pragma unroll 1
    for (int first = 0; first < problem_.sequence_count(); first += blockDim.x) {
      const auto [index, span, load] = sequence_in(first);
      survey = survey + Survey{load.work(), load.longest, span.falls()};
    }
    return block_inclusive_scan(survey).total;
  }

  // Each lane costs one candidate split length, and the warps share the sequences.
  FMHA_DEVICE int choose_split_blocks(const Survey& survey) const {
    static_assert(PlannedTileScheduler::kCandidates == kWarpSize);
    __shared__ SplitCost costs[kWarpSize][kWarpSize];
    __shared__ int chosen;
    const int warp = threadIdx.x / kWarpSize, lane = lane_index();
    const int split_blocks = scheduler_.split_blocks(lane, survey.work, survey.longest);
    SplitCost cost{};
#pragma unroll 1
    for (int first = 0; first < problem_.sequence_count(); first += blockDim.x) {
      const SequenceLoad load = sequence_in(first).load;
      for (uint32_t busy = __ballot_sync(kAllLanes, load.tiles > 0); busy; busy &= busy - 1) {
        cost.add(from_lane(load, __ffs(busy) - 1), split_blocks);
      }
    }
    costs[warp][lane] = cost;
    __syncthreads();
    if (warp == 0) {
#pragma unroll 8
      for (int other = 1; other < block_warps(); ++other) cost.add(costs[other][lane]);
      // Positive floats are ordered like their bits. Of equals, the first splits least.
      const uint32_t time = __float_as_uint(scheduler_.time_for(problem_, cost, split_blocks));
      const uint32_t best = __ballot_sync(kAllLanes, time == __reduce_min_sync(kAllLanes, time));
      if (lane == __ffs(best) - 1) chosen = split_blocks;
    }
    __syncthreads();
    return chosen;
  }

  // Appends a sequence for each thread. Their order within a class varies, but changes no result.
  FMHA_DEVICE void list_round(const Sequence& sequence, int split_blocks) {
    __shared__ int class_sizes[kWarpSize];
    __shared__ Counts sorted[kMaxCtaThreads];
    const SequenceLoad& load = sequence.load;
    const bool is_listed = load.tiles > 0;
    const int num_splits = scheduler_.num_splits(problem_, sequence.span, load, split_blocks),
              split_tokens = num_splits > 1 ? load.queries : 0;
    const Counts own = {load.tiles * num_splits, split_tokens * num_splits, split_tokens};

    if (threadIdx.x < kWarpSize) class_sizes[threadIdx.x] = 0;
    __syncthreads();
    const int length_class = is_listed ? load.length_class() : 0;
    const int in_class = is_listed ? atomicAdd(class_sizes + length_class, 1) : 0;
    __syncthreads();
    const int class_end = warp_inclusive_scan(class_sizes[lane_index()]);
    const int place = from_lane(class_end, length_class) - 1 - in_class;
    const int listed = from_lane(class_end, kWarpSize - 1);
    if (is_listed) sorted[place] = own;
    __syncthreads();
    const auto sum = block_inclusive_scan(threadIdx.x < listed ? sorted[threadIdx.x] : Counts{});
    sorted[threadIdx.x] = counts_ + sum.inclusive;
    __syncthreads();

    if (is_listed) {
      const Counts end = sorted[place];
      const PlanEntry entry = {end.tiles, sequence.index, num_splits, end.parts - own.parts,
                               sequence.span};
      scheduler_.scratch.entries[entries_ + place] = entry;
      if (num_splits > 1)
        scheduler_.list_split_tokens(problem_, entry, end.split_tokens - split_tokens);
    }
    entries_ += listed, counts_ = counts_ + sum.total;
  }

  const ForwardProblem& problem_;
  const PlannedTileScheduler& scheduler_;
  const Sequence first_;
  int entries_ = 0;
  Counts counts_{};
};

__global__ void __launch_bounds__(kMaxCtaThreads)
    attention_plan(const __grid_constant__ PlanParams params) {
  allow_next_kernel();
  Planner(params).run();
  wait_for_prior_kernel();
}

}  // namespace

KernelImage plan_image(int sequences) {
  // Few warps are quicker at barriers, and many at costing candidates.
  constexpr int kWarpSequences = 8;
  const int warps = clamp(ceil_div(sequences, kWarpSequences), 1, kWarpSize);
  return image_of(&attention_plan, warps * kWarpSize);
}

}  // namespace fmha::prepare
