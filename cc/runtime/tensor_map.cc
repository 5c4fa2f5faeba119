// Encodes TMA descriptors through the driver's cuTensorMapEncodeTiled.
#include "runtime/tensor_map.h"

#include <cuda_runtime_api.h>

#include "core/swizzle_atom.h"

namespace fmha {
namespace {

// Looked up rather than linked, so that the module loads on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

Status encode_tensor_map(const HeadArray& array, Box box, CUtensorMap* map) {
  static const auto encode = find_encoder();
  if (!encode) return internal_error("the CUDA driver has no cuTensorMapEncodeTiled");

  const cuuint64_t sizes[] = {cuuint64_t(array.size), cuuint64_t(array.heads),
                              cuuint64_t(array.tokens), cuuint64_t(array.batch)};
  const cuuint64_t row_bytes = sizes[0] * 2;
  const cuuint64_t strides[] = {row_bytes * array.steps.head, row_bytes * array.steps.token,
                                row_bytes * array.element_rows()};
  const cuuint32_t box_sizes[] = {SwizzleAtom::kColumns, cuuint32_t(box.heads),
                                  cuuint32_t(box.tokens), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  // Loads only move bits, so one 16-bit type serves for both.
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(array.data), sizes, strides,
             box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return internal_error("cuTensorMapEncodeTiled gave error ", result, " for an array [",
                        array.batch, ", ", array.tokens, ", ", array.heads, ", ", array.size,
                        "] at ", array.data);
}

}  // namespace fmha
