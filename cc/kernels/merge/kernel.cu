// The kernel that merges attention states (pairs of O and lse) for the public state functions.
#include "kernels/merge/instances.h"
#include "kernels/merge/partial.cuh"

namespace fmha::merge {
namespace {

// For a row that `where` leaves out: the first part, even if it is empty.
template <class Element, int kVector>
FMHA_DEVICE void keep_first(const MergeProblem& problem, int64_t index) {
  if (problem.out == problem.outs[0]) return;
  const auto first =
      Vector<Element, kVector>::load(static_cast<const Element*>(problem.outs[0]) + index);
  float values[kVector];
#pragma unroll
  for (int each = 0; each < kVector; ++each) values[each] = first[each];
  store_rounded(problem.out_type, problem.out, index, values);
}

template <class Element, int kVector, int kInFlight>
__global__ void __launch_bounds__(kMergeThreads, kInFlight == 2 ? 4 : 3)
    merge_states(const __grid_constant__ Params params) {
  const MergeProblem& problem = params.problem;
  const MergePlan& plan = params.plan;
  const MergePlan::Thread thread = plan.thread_at(blockIdx.x, blockIdx.y, threadIdx.x);
  const bool exists = thread.row < problem.rows;
  const bool merges = exists && (!problem.where || problem.where[thread.row]);
  const bool writes = exists && thread.part_lane == 0;
  const MergeProblem::Row row = merges ? problem.row_at(thread.row) : MergeProblem::Row{};

  // All threads go round equally often, because they meet at barriers.
  Partial<kVector> partial;
  int offset = 0;
  do {
    const int first_column = offset + thread.first_column;
    partial =
        gather<Element, kVector, kInFlight>(problem, plan, row, thread.part_lane, first_column);
    // Two parts never need more lanes, and the shared memory would limit their small CTAs.
    if constexpr (kInFlight > 2) reduce_part_lanes(partial, plan, thread.part_lane);
    if (problem.lse) partial.normalize();
#pragma unroll
    for (int vector = 0; vector < kMergeVectors; ++vector) {
      const int column = first_column + vector * plan.column_step();
      const int64_t index = thread.row * problem.size + column;
      if (!writes || column >= problem.size) continue;
      if (merges) {
        store_rounded(problem.out_type, problem.out, index, partial.values[vector]);
      } else {
        keep_first<Element, kVector>(problem, index);
      }
    }
    offset += kMergeVectors * plan.column_step();
  } while (offset < problem.size);

  __syncwarp();  // In place, the row's other column lanes must have read the old lse.
  if (writes && thread.first_column == 0 && problem.lse) {
    problem.lse[thread.row] = merges ? partial.lse() : problem.lses[0][thread.row];
  }
}

template <class Element>
KernelImage image_for(const MergePlan& plan) {
  constexpr int kWidest = 16 / sizeof(Element);
  if (plan.vector == 1) return image_of(&merge_states<Element, 1, 4>, plan.cta_threads);
  return image_of(plan.parts_in_flight == 2 ? &merge_states<Element, kWidest, 2>
                                            : &merge_states<Element, kWidest, 4>,
                  plan.cta_threads);
}

}  // namespace

KernelImage image_for(DataType part_type, const MergePlan& plan) {
  if (part_type == DataType::kFloat16) return image_for<Float16>(plan);
  return part_type == DataType::kBfloat16 ? image_for<Bfloat16>(plan) : image_for<float>(plan);
}

Images all_images() {
  Images images;
  for (const DataType type : {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat32}) {
    const int widest = 16 / bytes_of(type);
    for (const MergePlan& plan : {MergePlan{1, 4}, MergePlan{widest, 2}, MergePlan{widest, 4}})
      images.push_back(image_for(type, plan));
  }
  return images;
}

}  // namespace fmha::merge
