// XLA's prepare stage: loads the kernels that a call may launch, before the GPUs meet.
#pragma once

#include <type_traits>

#include "ffi/decode.h"
#include "runtime/launches.h"

namespace fmha {

template <class Problem>
Status prepare_call(ListImages list, xla::ffi::RemainingArgs operands,
                    xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes) {
  FMHA_RETURN_IF_FAILED(load_kernels(list, kernel_type(operands, results)));
  if constexpr (std::is_same_v<Problem, ForwardCall> || std::is_same_v<Problem, BackwardProblem>) {
    if (attributes.contains("score_function")) {
      Call call(operands, results, attributes);
      call.assume_addresses();
      Problem problem{};
      FMHA_RETURN_IF_FAILED(decode(call, &problem));
      return load_function_kernels(problem);
    }
  }
  return {};
}

}  // namespace fmha
