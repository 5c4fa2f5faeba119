// Describes arrays to the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "core/problem/forward_problem.h"
#include "core/status.h"

namespace fmha {

// An array [batch, tokens, heads, size] of 16-bit elements, or pairs of bytes.
struct HeadArray {
  const void* data;
  int batch, tokens, heads, size;
  RowSteps steps;
  int page_rows = 0;  // Of a pool, whose pages take the place of the batch.

  int64_t element_rows() const {
    return page_rows ? page_rows : max(int64_t{tokens} * steps.token, int64_t{heads} * steps.head);
  }
};

// The gaps in a packed array count as heads.
inline HeadArray query_array(const ForwardProblem& problem) {
  const int heads = problem.query_heads + problem.key_heads * problem.query_gap;
  return {problem.query,
          problem.batch,
          problem.queries,
          heads,
          problem.head_size * bytes_of(problem.query_type) / 2,
          problem.query_steps};
}

inline HeadArray keys_or_values(const ForwardProblem& problem, const void* data, int count,
                                int size) {
  if (!problem.is_paged()) {
    return {data, count, problem.keys, problem.key_heads, size, problem.key_steps};
  }
  const Pages& pages = problem.pages;
  const RowSteps steps = {pages.slot_rows, pages.head_rows};
  return {data,  count * pages.count, pages.size.value(), problem.key_heads, size,
          steps, pages.page_rows};
}

inline HeadArray key_array(const ForwardProblem& problem) {
  return keys_or_values(problem, problem.key, problem.key_batch.count,
                        problem.head_size * bytes_of(problem.key_type) / 2);
}

inline HeadArray value_array(const ForwardProblem& problem) {
  return keys_or_values(problem, problem.value, problem.value_batch.count,
                        problem.value_size * bytes_of(problem.value_type) / 2);
}

// What one load fetches: a swizzle atom of columns from this many rows.
struct Box {
  int tokens, heads;
};

Status encode_tensor_map(const HeadArray& array, Box box, CUtensorMap* map);

// Those of a backward kernel's parameters.
template <class Params>
Status encode_backward_maps(int block_m, int block_n, Params* params) {
  const ForwardProblem& problem = params->problem.forward;
  const Box block = {block_m, 1}, tile = {block_n, 1};
  const HeadArray dout = {params->problem.dout, problem.batch,      problem.queries,
                          problem.query_heads,  problem.value_size, {problem.query_heads, 1}};
  FMHA_RETURN_IF_FAILED(encode_tensor_map(query_array(problem), block, &params->query));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(dout, block, &params->dout));
  FMHA_RETURN_IF_FAILED(encode_tensor_map(key_array(problem), tile, &params->key));
  return encode_tensor_map(value_array(problem), tile, &params->value);
}

}  // namespace fmha
