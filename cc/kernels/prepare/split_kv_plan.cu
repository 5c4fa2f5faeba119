// Makes the forward pass's plan, in one block. core/scheduler/split_kv_plan.h says what it holds.
#include "arch/block_scan.cuh"
#include "kernels/prepare/instances.h"

namespace fmha::prepare {
namespace {

struct Survey {
  float work;
  int longest, offsets_fall;

  FMHA_DEVICE Survey operator+(const Survey& other) const {
    return {work + other.work, larger(longest, other.longest), offsets_fall | other.offsets_fall};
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
  FMHA_DEVICE explicit Planner(const PlanParameters& parameters)
      : problem_(parameters.problem), schedule_(parameters.schedule), first_(read_sequence(0)) {}

  FMHA_DEVICE void run() {
    const Survey survey = survey_sequences();
    int piece_blocks = larger(survey.longest, 1);
    if (!survey.offsets_fall) {
      if (schedule_.may_split(problem_, survey.work, survey.longest)) {
        piece_blocks = choose_piece_blocks(survey);
      }
      // Sorting within rounds is enough: with more than one, no single tile takes long.
      for (int first = 0; first < problem_.sequence_count(); first += blockDim.x) {
        list_round(sequence_in(first), piece_blocks);
      }
    }
    if (threadIdx.x < PlanEntry::kEndMarks) schedule_.scratch.entries[entries_ + threadIdx.x] = {};
    if (threadIdx.x == 0) {
      *schedule_.scratch.header = {counts_.split_tokens,
                                   divide_rounding_up(survey.longest, piece_blocks),
                                   survey.offsets_fall};
    }
  }

 private:
  // Neighbours go to different warps, which shares them out evenly for weighing candidates.
  FMHA_DEVICE Sequence read_sequence(int round_start) const {
    const int index = round_start + lane_index() * block_warps() + threadIdx.x / kWarpThreads;
    if (index >= problem_.sequence_count()) return {};
    const Span span = problem_.span_of(index);
    return {index, span, schedule_.load_of(problem_, index, span)};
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
    return block_running_sum(survey).total;
  }

  // Each lane weighs one candidate, and the warps share the sequences.
  FMHA_DEVICE int choose_piece_blocks(const Survey& survey) const {
    static_assert(PlannedSchedule::kCandidates == kWarpThreads);
    __shared__ SplitCost costs[kWarpThreads][kWarpThreads];
    __shared__ int chosen;
    const int warp = threadIdx.x / kWarpThreads, lane = lane_index();
    const int piece_blocks = schedule_.piece_blocks(lane, survey.work, survey.longest);
    SplitCost cost{};
#pragma unroll 1
    for (int first = 0; first < problem_.sequence_count(); first += blockDim.x) {
      const SequenceLoad load = sequence_in(first).load;
      for (uint32_t busy = __ballot_sync(kAllLanes, load.tiles > 0); busy; busy &= busy - 1) {
        cost.add(from_lane(load, __ffs(busy) - 1), piece_blocks);
      }
    }
    costs[warp][lane] = cost;
    __syncthreads();
    if (warp == 0) {
#pragma unroll 8
      for (int other = 1; other < block_warps(); ++other) cost.add(costs[other][lane]);
      // Positive floats are ordered like their bits. Of equals, the first splits least.
      const uint32_t time = __float_as_uint(schedule_.time_for(problem_, cost, piece_blocks));
      const uint32_t best = __ballot_sync(kAllLanes, time == __reduce_min_sync(kAllLanes, time));
      if (lane == __ffs(best) - 1) chosen = piece_blocks;
    }
    __syncthreads();
    return chosen;
  }

  // Appends a sequence for each thread. Their order within a class varies, but changes no result.
  FMHA_DEVICE void list_round(const Sequence& sequence, int piece_blocks) {
    __shared__ int class_sizes[kWarpThreads];
    __shared__ Counts sorted[kMostBlockThreads];
    const SequenceLoad& load = sequence.load;
    const bool is_listed = load.tiles > 0;
    const int pieces = load.pieces(piece_blocks), split_tokens = pieces > 1 ? load.queries : 0;
    const Counts own = {load.tiles * pieces, split_tokens * pieces, split_tokens};

    if (threadIdx.x < kWarpThreads) class_sizes[threadIdx.x] = 0;
    __syncthreads();
    const int length_class = is_listed ? load.length_class() : 0;
    const int in_class = is_listed ? atomicAdd(class_sizes + length_class, 1) : 0;
    __syncthreads();
    const int class_end = warp_running_sum(class_sizes[lane_index()]);
    const int place = from_lane(class_end, length_class) - 1 - in_class;
    const int listed = from_lane(class_end, kWarpThreads - 1);
    if (is_listed) sorted[place] = own;
    __syncthreads();
    const auto sum = block_running_sum(threadIdx.x < listed ? sorted[threadIdx.x] : Counts{});
    sorted[threadIdx.x] = counts_ + sum.through_own;
    __syncthreads();

    if (is_listed) {
      const Counts end = sorted[place];
      const PlanEntry entry = {end.tiles, sequence.index, pieces, end.parts - own.parts,
                               sequence.span};
      schedule_.scratch.entries[entries_ + place] = entry;
      if (pieces > 1) schedule_.list_split_tokens(problem_, entry, end.split_tokens - split_tokens);
    }
    entries_ += listed, counts_ = counts_ + sum.total;
  }

  const ForwardProblem& problem_;
  const PlannedSchedule& schedule_;
  const Sequence first_;
  int entries_ = 0;
  Counts counts_{};
};

__global__ void __launch_bounds__(kMostBlockThreads)
    attention_plan(const __grid_constant__ PlanParameters parameters) {
  Planner(parameters).run();
}

}  // namespace

KernelImage plan_image(int sequences) {
  // Few warps are quicker at barriers, and many at weighing candidates.
  constexpr int kWarpSequences = 8;
  const int warps = clamp(divide_rounding_up(sequences, kWarpSequences), 1, kWarpThreads);
  return image_of(&attention_plan, warps * kWarpThreads);
}

}  // namespace fmha::prepare
