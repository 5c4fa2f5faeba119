// Lets tests configure the emulator, and run PTX of their own on it.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "on_cpu.h"
#include "ptx_emulator/fault.h"
#include "ptx_emulator/stand_in/settings.h"
#include "ptx_emulator/tensor_map.h"

namespace fmha::testing {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace emulator;

using Operands = std::vector<nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>;
using Results = std::vector<nb::ndarray<nb::c_contig, nb::device::cpu>>;

// The entry `test` gets a pointer to each operand, and then to each result.
void run_ptx(std::string_view ptx, const Operands& operands, const Results& results,
             uint32_t blocks, uint32_t threads) {
  const Kernel kernel = load_kernel(ptx, "test");
  GlobalMemory memory;
  std::vector<uint8_t> parameters;
  const auto pass = [&](const void* data, size_t bytes, Access access) {
    memory.allow(data, bytes, access);
    const auto* const pointer = reinterpret_cast<const uint8_t*>(&data);
    parameters.insert(parameters.end(), pointer, pointer + sizeof(data));
  };
  for (const auto& array : operands) pass(array.data(), array.nbytes(), Access::kRead);
  for (const auto& array : results) pass(array.data(), array.nbytes(), Access::kWrite);
  run({kernel, {blocks}, {threads}, 0, parameters, memory, emulator_settings});
}

// `box` follows the order of the array's axes. A `span` of 16 means no swizzle.
void write_tensor_map(Results::value_type target, Operands::value_type array,
                      const std::vector<int>& box, uint8_t span) {
  if (target.nbytes() < sizeof(TensorMap) || array.ndim() > TensorMap::kMaxAxes) {
    throw nb::value_error("the tensor map does not fit");
  }
  TensorMap map{TensorMap::kMark,
                uint8_t(array.ndim()),
                span,
                {Type::kUnsigned, int(8 * array.itemsize())},
                reinterpret_cast<uint64_t>(array.data())};
  for (int axis = 0; axis < map.rank; ++axis) {
    const int outer = map.rank - 1 - axis;
    map.strides[axis] = array.stride(outer) * array.itemsize();
    map.last_indices[axis] = array.shape(outer) - 1, map.box[axis] = box.at(outer);
  }
  std::memcpy(target.data(), &map, sizeof(map));
}

}  // namespace

void bind_emulator(nb::module_& module) {
  nb::exception<Fault>(module, "Fault");
  module.def(
      "configure_emulator",
      [](int num_sms, uint32_t seed, int capability) {
        emulator_settings = {num_sms, seed, capability};
      },
      "num_sms"_a = kNumSms, "seed"_a = 0, "capability"_a = 90);
  module.def("take_launches", take_launches);
  module.def("write_tensor_map", write_tensor_map);
  module.def("run_ptx", run_ptx, "ptx"_a, "operands"_a, "results"_a.noconvert(), "blocks"_a = 1,
             "threads"_a = kLanes);
}

}  // namespace fmha::testing
