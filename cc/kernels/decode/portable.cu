// The decode kernels for every GPU.
#include "kernels/decode/kernel.cuh"

namespace fmha::decode {

const std::vector<Instance>& portable_instances() {
  static const std::vector<Instance> all = instances_for<4, kPortableSharedBytes>();
  return all;
}

}  // namespace fmha::decode
