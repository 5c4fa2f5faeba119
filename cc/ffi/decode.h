// Turns custom calls into checked problems. docs/internals/ffi.md gives each target's operands.
#pragma once

#include "core/problem/backward_problem.h"
#include "core/problem/merge_problem.h"
#include "core/problem/quantize_problem.h"
#include "core/problem/serving_step.h"
#include "core/problem/sparse_problem.h"
#include "core/problem/top_k_problem.h"
#include "ffi/call.h"

namespace fmha {

Status decode(Call& call, ForwardCall* whole);
Status decode(Call& call, BackwardProblem* problem);
Status decode(Call& call, SparseCall* whole);
Status decode(Call& call, SparseBackwardProblem* problem);
Status decode(Call& call, MergeProblem* problem);
Status decode(Call& call, QuantizeProblem* problem);
Status decode(Call& call, TopKProblem* problem);

}  // namespace fmha
