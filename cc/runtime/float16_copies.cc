// Lays out a float32 call's float16 copies, and launches the kernels that make them.
#include "runtime/float16_copies.h"

#include "kernels/float16_copies/instances.h"
#include "runtime/backward_steps.h"

namespace fmha {
namespace {

using Array = Float16Copies::Array;

// cc/ffi/scratch.h has the size of all this.
Float16Copies lay_out(const ForwardProblem& problem, const BackwardProblem* backward) {
  Float16Copies copies = {};
  copies.problem = problem, copies.is_backward = backward != nullptr;
  const int64_t seen = min<int64_t>(problem.keys, problem.window.left + problem.window.right + 1);
  copies.log_pairs = std::log2(seen * std::sqrt(problem.value_size));

  const auto of_queries = [&](const void* source, int size) -> Float16Copies::Operand {
    return {static_cast<const float*>(source), nullptr, problem.batch, problem.queries, size,
            FastDivmod(problem.group_heads)};
  };
  const auto of_keys = [&](const void* source, int elements, int size) -> Float16Copies::Operand {
    return {
        static_cast<const float*>(source), nullptr, elements, problem.keys, size, FastDivmod(1)};
  };
  auto& operands = copies.operands;
  operands[Array::kQuery] = of_queries(problem.query, problem.head_size);
  operands[Array::kKey] = of_keys(problem.key, problem.key_batch.count, problem.head_size);
  operands[Array::kValue] = of_keys(problem.value, problem.value_batch.count, problem.value_size);
  if (backward) {
    operands[Array::kDout] = of_queries(backward->dout, problem.value_size);
    operands[Array::kDlse] = of_queries(backward->dlse, 1);
    if (backward->is_part) operands[Array::kOut] = of_queries(problem.out, problem.value_size);
  }

  char* next = static_cast<char*>(problem.float16_scratch);
  const auto take = [&](int64_t bytes) { return static_cast<void*>((next += bytes) - bytes); };
  for (int array = 0; array < Float16Copies::kCopied; ++array) {
    Float16Copies::Operand& own = operands[array];
    own.copy = take(sizeof(uint16_t) * own.elements * own.tokens * problem.key_heads *
                    own.group_heads.value() * own.size);
  }
  const int64_t heads = int64_t{problem.batch} * problem.key_heads;
  copies.head_scales = static_cast<HeadScales*>(take(heads * sizeof(HeadScales)));
  copies.heads_left = static_cast<int*>(take(sizeof(uint64_t)));
  for (auto& own : operands) own.norms = static_cast<RowNorms*>(take(heads * sizeof(RowNorms)));
  const auto take_words = [&](int64_t count) {
    return static_cast<uint32_t*>(take(count * sizeof(uint32_t)));
  };
  for (int array = 0; array < Float16Copies::kCopied; ++array)
    operands[array].column_maxima = take_words(heads * operands[array].size);
  if (may_have_dead_tokens(problem)) {
    const bool by_head = heads_may_see_different_keys(problem);
    for (const int array : {Array::kQuery, Array::kKey, Array::kValue}) {
      Float16Copies::Operand& own = operands[array];
      const int own_heads = by_head ? problem.key_heads * own.group_heads.value() : 1;
      const int words = ceil_div(own.tokens, LiveTokens::kWordBits);
      own.live = {take_words(int64_t{own.elements} * own_heads * words), own_heads, words};
    }
    for (const int array : {Array::kDout, Array::kDlse, Array::kOut})
      operands[array].live = operands[Array::kQuery].live;
  }
  copies.cleared_words = reinterpret_cast<int*>(next) - copies.heads_left;
  return copies;
}

Float32Passes<ForwardProblem> passes_with(const Float16Copies& copies) {
  ForwardProblem in_float16 = copies.problem, in_tf32 = copies.problem;
  in_float16.query_type = in_float16.key_type = in_float16.value_type = DataType::kFloat16;
  in_float16.query = copies.operands[Array::kQuery].copy;
  in_float16.key = copies.operands[Array::kKey].copy;
  in_float16.value = copies.operands[Array::kValue].copy;
  in_float16.head_scales = copies.head_scales;
  in_tf32.heads_left = {copies.head_scales, copies.heads_left};
  in_tf32.parts = 0;  // The combine kernel would overwrite the heads that are done.
  return {in_float16, in_tf32};
}

Status make(const Float16Copies& copies, cudaStream_t stream) {
  const float16_copies::Params all(copies, Array::kArrays), copied(copies, Float16Copies::kCopied);
  FMHA_RETURN_IF_FAILED(clear(copies.heads_left, copies.cleared_words, stream));
  if (copies.operands[Array::kQuery].live.words) {
    const float16_copies::LiveTokenParams live(copies);
    FMHA_RETURN_IF_FAILED(
        launch(float16_copies::live_tokens_image(), live.blocks(), &live, stream));
  }
  FMHA_RETURN_IF_FAILED(launch(float16_copies::measure_image(), all.blocks(), &all, stream));
  return launch(float16_copies::copy_image(), copied.blocks(), &copied, stream);
}

}  // namespace

Float32Passes<ForwardProblem> passes_of(const ForwardProblem& problem) {
  return passes_with(lay_out(problem, nullptr));
}

Float32Passes<BackwardProblem> passes_of(const BackwardProblem& problem) {
  const Float16Copies copies = lay_out(problem.forward, &problem);
  const Float32Passes<ForwardProblem> forward = passes_with(copies);
  BackwardProblem in_float16 = problem, in_tf32 = problem;
  in_float16.forward = forward.in_float16, in_tf32.forward = forward.in_tf32;
  in_float16.dout = copies.operands[Array::kDout].copy;
  in_float16.log_prob_gain = HeadScales::kProbGain * std::log(2.f);
  return {in_float16, in_tf32};
}

Status make_float16_copies(const ForwardProblem& problem, cudaStream_t stream) {
  return make(lay_out(problem, nullptr), stream);
}

Status make_float16_copies(const BackwardProblem& problem, cudaStream_t stream) {
  return make(lay_out(problem.forward, &problem), stream);
}

Images float16_copy_images() {
  return {float16_copies::live_tokens_image(), float16_copies::measure_image(),
          float16_copies::copy_image()};
}

}  // namespace fmha
