// The driver's encoder of tensor maps, with the checks that cuda.h documents.
#include <cstring>
#include <iterator>

#include "ptx_emulator/stand_in/stream.h"
#include "ptx_emulator/tensor_map.h"

namespace fmha::testing {

using emulator::TensorMap;
using emulator::Type;

CUresult encode_tiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill) {
  // In the order of CUtensorMapDataType.
  constexpr const char* kTypes[] = {"u8",  "u16", "u32", "s32", "u64",
                                    "s64", "f16", "f32", "f64", "bf16"};
  if (type >= std::size(kTypes) || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (rank < 1 || rank > TensorMap::kMaxAxes) return CUDA_ERROR_INVALID_VALUE;

  TensorMap map{TensorMap::kMark, uint8_t(rank), uint8_t(16 << swizzle), *Type::named(kTypes[type]),
                reinterpret_cast<uint64_t>(data)};
  const uint32_t row_bytes = box[0] * map.element.bytes();
  bool is_valid = reinterpret_cast<uint64_t>(result) % 64 == 0 && map.address % 16 == 0 &&
                  row_bytes % 16 == 0 &&
                  (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= map.swizzle_span);
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const uint64_t stride = axis == 0 ? 0 : strides[axis - 1];
    is_valid &= 1 <= sizes[axis] && sizes[axis] <= 1ull << 32;
    is_valid &= stride % 16 == 0 && stride < 1ull << 40;
    is_valid &= 1 <= box[axis] && box[axis] <= 256 && 1 <= steps[axis] && steps[axis] <= 8;
    if (is_valid && axis > 0 && steps[axis] > 1) return CUDA_ERROR_NOT_SUPPORTED;
    map.strides[axis] = stride, map.last_indices[axis] = sizes[axis] - 1, map.box[axis] = box[axis];
  }
  if (!is_valid) return CUDA_ERROR_INVALID_VALUE;
  static_assert(sizeof(map) <= sizeof(*result));
  std::memcpy(result, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace fmha::testing
