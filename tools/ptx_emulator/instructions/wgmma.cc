// WGMMA. Each warp computes its own 16 rows, when it waits for them.
#include <algorithm>
#include <cmath>
#include <memory>

#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/tensor_map.h"

namespace fmha::emulator {

// What a statement fixes.
struct ProductForm {
  enum Input { kFloat16, kBfloat16, kE4m3, kInt8, kUint8 } input;
  int columns;
  bool left_is_transposed, right_is_transposed;
  float sign;
  std::vector<int> sum_slots, left_slots;  // The latter is empty if it is in shared memory.
  int line;
};

namespace {

constexpr int kRows = 16, kDepth = 16, kMaxColumns = 256;

// Vectors run down the rows, so the right operand can be read in either order.
using Vector = float __attribute__((vector_size(32)));
union Column {
  Vector halves[2];
  float rows[kRows];
};

// An operand in shared memory. Its lines are the left operand's rows or the right's columns.
class SharedMatrix {
 public:
  SharedMatrix(uint64_t descriptor, bool is_transposed)
      : start_((descriptor & 0x3fff) << 4),
        leading_((descriptor >> 16 & 0x3fff) << 4),
        stride_((descriptor >> 32 & 0x3fff) << 4),
        span_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        is_transposed_(is_transposed) {
    if (descriptor >> 49 & 7) fail("unknown layout: the descriptor has a base offset");
  }

  // Writes groups of eight lines: [line][depth], or [depth][line] if the matrix is transposed.
  template <class Half>
  void read(Block& block, int first_line, int lines, float* target) const {
    for (int line = first_line; line < first_line + lines; line += 8) {
      uint16_t group[8 * kDepth];
      const uint32_t start = group_start(line);
      for (int chunk = 0; chunk < kDepth; ++chunk) {
        std::memcpy(group + 8 * chunk, block.shared(swizzle(start + offset_of(chunk), span_), 16),
                    16);
      }
      for (const uint16_t half : group) *target++ = Half::widen(half);
    }
  }

  // The same for 16 of the 32 bytes of depth, which is never transposed.
  template <class Byte>
  void read_bytes(Block& block, int first_line, int lines, int half, float* target) const {
    for (int line = first_line; line < first_line + lines; ++line) {
      const uint32_t address = group_start(line) + offset_of(line % 8 * 2 + half);
      const uint8_t* const bytes = block.shared(swizzle(address, span_), 16);
      for (int depth = 0; depth < kDepth; ++depth) *target++ = Byte::widen(bytes[depth]);
    }
  }

 private:
  // The canonical layouts of the PTX manual.
  uint32_t group_start(uint32_t line) const {
    if (!is_transposed_ || span_ == 16) return start_ + line / 8 * stride_;
    return start_ + 2 * line / span_ * leading_ + 2 * line % span_;
  }

  uint32_t offset_of(uint32_t chunk) const {
    if (is_transposed_) return chunk % 8 * span_ + chunk / 8 * (span_ == 16 ? leading_ : stride_);
    return chunk / 2 * span_ + chunk % 2 * (span_ == 16 ? leading_ : 16);
  }

  uint32_t start_, leading_, stride_, span_;
  bool is_transposed_;
};

template <class Half>
void read_left(Warp& warp, const Product& product, Column (&left)[kDepth]) {
  const ProductForm& form = *product.form;
  if (form.left_slots.empty()) {
    float groups[2][8 * kDepth];
    SharedMatrix(product.left_descriptor, form.left_is_transposed)
        .read<Half>(warp.block(), warp.index() % 4 * kRows, kRows, groups[0]);
    const int row_step = form.left_is_transposed ? 1 : kDepth;
    const int depth_step = form.left_is_transposed ? 8 : 1;
    for (int depth = 0; depth < kDepth; ++depth) {
      for (int row = 0; row < kRows; ++row) {
        left[depth].rows[row] = groups[row / 8][row % 8 * row_step + depth * depth_step];
      }
    }
  }
  for (size_t word = 0; word < form.left_slots.size(); ++word) {
    const uint16_t* const halves = warp.values<uint16_t>(form.left_slots[word]);
    float values[8 * 8];
    for (int index = 0; index < 8 * 8; ++index) values[index] = Half::widen(halves[index]);
    for (int index = 0; index < 8 * 8; ++index) {
      left[word / 2 * 8 + index % 8].rows[word % 2 * 8 + index / 8] = values[index];
    }
  }
  for (Column& column : left) column.halves[0] *= form.sign, column.halves[1] *= form.sign;
}

template <int kColumnStep, int kDepthStep>
void multiply_group(const Column (&left)[kDepth], const float* right, Column* sums) {
  constexpr int kAtOnce = 4;  // As many as keep the accumulators in the host's registers.
  for (int first = 0; first < 8; first += kAtOnce) {
    Vector totals[2 * kAtOnce];
    for (int index = 0; index < 2 * kAtOnce; ++index) {
      totals[index] = sums[first + index / 2].halves[index % 2];
    }
#pragma GCC unroll 1
    for (int depth = 0; depth < kDepth; ++depth) {
      for (int index = 0; index < 2 * kAtOnce; ++index) {
        totals[index] += left[depth].halves[index % 2] *
                         right[(first + index / 2) * kColumnStep + depth * kDepthStep];
      }
    }
    for (int index = 0; index < 2 * kAtOnce; ++index) {
      sums[first + index / 2].halves[index % 2] = totals[index];
    }
  }
}

template <class Half>
void multiply(Warp& warp, const Product& product, Column* sums) {
  const ProductForm& form = *product.form;
  Column left[kDepth];
  float right[kMaxColumns * kDepth];
  read_left<Half>(warp, product, left);
  SharedMatrix(product.right_descriptor, form.right_is_transposed)
      .read<Half>(warp.block(), 0, form.columns, right);
  const auto group = form.right_is_transposed ? multiply_group<1, 8> : multiply_group<kDepth, 1>;
  for (int column = 0; column < form.columns; column += 8) {
    group(left, right + column * kDepth, sums + column);
  }
}

// The 32 bytes of depth, in two halves that are each laid out like a 16-bit MMA's operands.
template <class Byte>
struct ByteOperands {
  Column left[2][kDepth];
  float right[2][kMaxColumns * kDepth];

  ByteOperands(Warp& warp, const Product& product) {
    const ProductForm& form = *product.form;
    for (int half = 0; half < 2; ++half) {
      float rows[kRows * kDepth];
      if (form.left_slots.empty()) {
        SharedMatrix(product.left_descriptor, false)
            .read_bytes<Byte>(warp.block(), warp.index() % 4 * kRows, kRows, half, rows);
      }
      for (size_t word = 0; word < form.left_slots.size() / 2; ++word) {
        const uint8_t* const bytes = warp.values<uint8_t>(form.left_slots[2 * half + word]);
        for (int index = 0; index < 8 * kDepth; ++index)
          rows[word * 8 * kDepth + index] = Byte::widen(bytes[index]);
      }
      for (int index = 0; index < kRows * kDepth; ++index)
        left[half][index % kDepth].rows[index / kDepth] = form.sign * rows[index];
      SharedMatrix(product.right_descriptor, false)
          .read_bytes<Byte>(warp.block(), 0, form.columns, half, right[half]);
    }
  }
};

float leading_bit(float value) { return bit_cast<float>(bit_cast<uint32_t>(value) & 0x7f800000); }

// Hopper aligns the old sum and the 32 products to the largest of their exponents, and cuts each
// off 13 bits below that. Small products thus shrink once the sum is large.
void multiply_e4m3(Warp& warp, const Product& product, Column* sums) {
  const ByteOperands<E4m3> operands(warp, product);
  const auto each_term = [&](int column, auto visit) {
    for (int half = 0; half < 2; ++half) {
      for (int depth = 0; depth < kDepth; ++depth) {
        const float right = operands.right[half][column * kDepth + depth];
#pragma GCC unroll 1  // Or it is not vectorized.
        for (int row = 0; row < kRows; ++row)
          visit(row, operands.left[half][depth].rows[row], right);
      }
    }
  };
  for (int column = 0; column < product.form->columns; ++column) {
    float* const sum = sums[column].rows;
    float largest[kRows], inverse_step[kRows], steps[kRows];
    for (int row = 0; row < kRows; ++row) largest[row] = std::max(leading_bit(sum[row]), 0x1p-99f);
    each_term(column, [&](int row, float left, float right) {
      largest[row] = std::max(largest[row], leading_bit(left) * leading_bit(right));
    });
    for (int row = 0; row < kRows; ++row) {
      inverse_step[row] = 0x1p13f / largest[row];
      steps[row] = std::trunc(sum[row] * inverse_step[row]);
    }
    each_term(column, [&](int row, float left, float right) {
      steps[row] += std::trunc(left * right * inverse_step[row]);
    });
    for (int row = 0; row < kRows; ++row)
      sum[row] = bit_cast<float>(bit_cast<uint32_t>(steps[row] / inverse_step[row]) & ~0x3ffu);
  }
}

template <class Change>
void change_sums(Column* sums, int columns, Change change) {
  for (int column = 0; column < columns; ++column) {
    for (float& sum : sums[column].rows) sum = change(sum);
  }
}

struct Uint8 {
  static float widen(uint8_t byte) { return byte; }
};

// Exact for sums up to 2^24.
template <class Byte>
void multiply_integers(Warp& warp, const Product& product, Column* sums) {
  const ByteOperands<Byte> operands(warp, product);
  const int columns = product.form->columns;
  change_sums(sums, columns, [](float sum) { return float(bit_cast<int32_t>(sum)); });
  for (int half = 0; half < 2; ++half) {
    for (int column = 0; column < columns; column += 8) {
      multiply_group<kDepth, 1>(operands.left[half], operands.right[half] + column * kDepth,
                                sums + column);
    }
  }
  change_sums(sums, columns, [](float sum) { return bit_cast<float>(int32_t(sum)); });
}

template <Access kAccess>
void move_sums(Warp& warp, const std::vector<int>& slots, Column* sums) {
  for (size_t index = 0; index < slots.size(); ++index) {
    float* __restrict const lanes = warp.values<float>(slots[index]);
    float* __restrict const first = sums[index / 4 * 8 + index % 2].rows + index / 2 % 2 * 8;
    for (int row = 0; row < 8; ++row) {
      for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
        float &sum = first[2 * quad_lane * kRows + row], &value = lanes[4 * row + quad_lane];
        kAccess == Access::kRead ? sum = value : value = sum;
      }
    }
  }
}

// Consecutive MMAs into the same registers keep their accumulators in columns.
template <class Iterator>
void finish_products(Warp& warp, Iterator entry, Iterator end) {
  Column sums[kMaxColumns];
  while (entry != end) {
    const std::vector<int>& slots = entry->work.form->sum_slots;
    if (entry->work.keeps_sums) move_sums<Access::kRead>(warp, slots, sums);
    for (; entry != end && entry->work.form->sum_slots == slots; ++entry) {
      const ProductForm& form = *entry->work.form;
      if (!entry->work.keeps_sums) std::fill_n(sums, form.columns, Column{});
      try {
        constexpr decltype(&multiply_e4m3) kByInput[] = {multiply<Float16>, multiply<Bfloat16>,
                                                         multiply_e4m3, multiply_integers<Int8>,
                                                         multiply_integers<Uint8>};
        kByInput[form.input](warp, entry->work, sums);
      } catch (const Fault& fault) {
        fail(fault.what(), "\n  by the wgmma of PTX line ", form.line);
      }
    }
    move_sums<Access::kWrite>(warp, slots, sums);
  }
}

std::vector<int> slots_of(const Operand& list) {
  std::vector<int> slots;
  for (const Operand& element : list.elements) slots.push_back(element.slot);
  return slots;
}

Execute start_product(Statement& statement) {
  const auto form = std::make_shared<ProductForm>();
  const Operand left = statement[1], right = statement[2], keeps_sums = statement[3];
  form->line = statement.line;
  form->sum_slots = slots_of(statement[0]), form->left_slots = slots_of(left);
  form->columns = 2 * form->sum_slots.size();
  if (form->columns % 8 != 0 || form->columns > kMaxColumns) fail("wrong number of sums");
  const std::initializer_list<std::string_view> inputs = {"f16", "bf16", "e4m3", "s8", "u8"};
  form->input = static_cast<ProductForm::Input>(statement.require_one_of(inputs));
  const bool has_bytes = form->input >= ProductForm::kE4m3,
             is_whole = form->input >= ProductForm::kInt8;
  statement.require_one_of({inputs.begin()[form->input]});
  statement.require_one_of({text_of("m64n", form->columns, "k", kDepth << has_bytes)});
  statement.require_one_of({is_whole ? "s32" : "f32"});
  form->sign = is_whole ? 1 : statement.constant(4) * statement.constant(5);
  const bool left_is_shared = form->left_slots.empty();
  form->left_is_transposed = !has_bytes && left_is_shared && statement.constant(6);
  form->right_is_transposed = !has_bytes && statement.constant(6 + left_is_shared);
  return [=](Warp& warp, LaneMask) {
    const auto descriptor = [&](const Operand& operand) {
      const uint64_t* const values = warp.values<uint64_t>(operand.slot_for(8));
      if (!std::equal(values + 1, values + kLanes, values)) fail("the lanes' descriptors differ");
      return values[0];
    };
    warp.products.push({form.get(), left_is_shared ? descriptor(left) : 0, descriptor(right),
                        warp.lanes_where(keeps_sums) != 0});
  };
}

Execute commit(Statement&) {
  return [](Warp& warp, LaneMask) { warp.products.commit(); };
}

Execute wait(Statement& statement) {
  return [running = statement.constant(0)](Warp& warp, LaneMask) {
    // A buffer that was handed back too soon can now be overwritten.
    if (warp.yield()) return;
    warp.products.wait(running, [&](auto first, auto end) { finish_products(warp, first, end); });
  };
}

}  // namespace

void add_wgmma_instructions(InstructionTable& table) {
  table.general["wgmma.mma_async"] = start_product;
  table.general["wgmma.commit_group"] = commit;
  table.general["wgmma.wait_group"] = wait;
}

}  // namespace fmha::emulator
