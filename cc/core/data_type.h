// The element types of operands.
#pragma once

#include "core/portability.h"

namespace fmha {

enum class DataType { kFloat16, kBfloat16, kFloat32, kE4m3, kInt8, kE5m2 };

FMHA_HOST_DEVICE constexpr bool is_8_bit(DataType type) { return type >= DataType::kE4m3; }

constexpr int bytes_of(DataType type) {
  return type == DataType::kFloat32 ? 4 : is_8_bit(type) ? 1 : 2;
}

}  // namespace fmha
