// The decode kernels for Hopper.
#include "kernels/decode/kernel.cuh"

namespace fmha::decode {

const std::vector<Instance>& hopper_instances() {
  static const std::vector<Instance> all = instances_for<8, 227 * 1024>();
  return all;
}

}  // namespace fmha::decode
