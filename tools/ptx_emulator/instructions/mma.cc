// mma.sync: a warp's own MMA, with M = 16, N = 8 and K = 16, or 8 in TF32.
#include <array>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {
namespace {

template <size_t kCount>
std::array<int, kCount> slots_of(const Operand& list) {
  if (list.elements.size() != kCount) fail("a fragment has the wrong number of registers");
  std::array<int, kCount> slots;
  for (size_t index = 0; index < kCount; ++index) slots[index] = list.elements[index].slot;
  return slots;
}

struct Tf32;

// A register of all lanes is 8 by 8 halves, or every other column of 8 by 8 accumulators. A TF32
// element, which is truncated, stands for itself and a zero.
template <class Half>
Execute multiply(const Statement& statement) {
  const auto results = slots_of<4>(statement[0]), lefts = slots_of<4>(statement[1]);
  const auto rights = slots_of<2>(statement[2]);
  const auto terms = slots_of<4>(statement[3]);
  return [=](Warp& warp, LaneMask) {
    float left[4][64], right[2][64], by_depth[16][8], sums[16][8];
    const auto widen = [&](int slot, float* target) {
      for (int index = 0; index < 64; ++index) {
        if constexpr (std::is_same_v<Half, Tf32>) {
          const uint32_t word = warp.values<uint32_t>(slot)[index / 2];
          target[index] = bit_cast<float>(index % 2 ? 0 : word & 0xffffe000);
        } else {
          target[index] = Half::widen(warp.values<uint16_t>(slot)[index]);
        }
      }
    };
    const auto sum_of = [&](int word, int lane) -> float& {
      return sums[word / 2 * 8 + lane / 4][lane % 4 * 2 + word % 2];
    };
    for (int word = 0; word < 2; ++word) widen(rights[word], right[word]);
    for (int index = 0; index < 128; ++index)
      by_depth[index / 64 * 8 + index % 8][index / 8 % 8] = right[index / 64][index % 64];
    for (int word = 0; word < 4; ++word) {
      widen(lefts[word], left[word]);
      const float* const lanes = warp.values<float>(terms[word]);
      for (int lane = 0; lane < kLanes; ++lane) sum_of(word, lane) = lanes[lane];
    }
    using Row = float __attribute__((vector_size(32), aligned(4)));
    for (int depth = 0; depth < 16; ++depth) {
      for (int row = 0; row < 16; ++row) {
        *reinterpret_cast<Row*>(sums[row]) +=
            left[depth / 8 * 2 + row / 8][row % 8 * 8 + depth % 8] *
            *reinterpret_cast<Row*>(by_depth[depth]);
      }
    }
    for (int word = 0; word < 4; ++word) {
      float* const lanes = warp.values<float>(results[word]);
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = sum_of(word, lane);
    }
  };
}

Execute product(Statement& statement) {
  for (const char* word : {"row", "col", "f32", "f32"}) statement.require_one_of({word});
  if (statement.require_one_of({"m16n8k16", "m16n8k8"})) {
    for (const char* word : {"tf32", "tf32"}) statement.require_one_of({word});
    return multiply<Tf32>(statement);
  }
  const bool is_bfloat = statement.require_one_of({"f16", "bf16"});
  statement.require_one_of({is_bfloat ? "bf16" : "f16"});
  return is_bfloat ? multiply<Bfloat16>(statement) : multiply<Float16>(statement);
}

}  // namespace

void add_mma_instructions(InstructionTable& table) { table.general["mma"] = product; }

}  // namespace fmha::emulator
