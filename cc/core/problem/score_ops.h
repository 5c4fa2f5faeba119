// The operations of a user's score function. Only the host sees them, and writes CUDA from them.
#pragma once

#include <algorithm>
#include <vector>

#include "core/problem/score_function.h"
#include "core/region.h"

namespace fmha {

enum class ValueType { kBool, kInt32, kUint32, kFloat32, kCount };

struct ScoreOp {
  // The operations that have a form of their own. `kOpSignatures` names all.
  enum Code {
    kScore = 0,
    kConstant = 1,
    kLoad = 2,
    kGather = 3,
    kCast = 4,
    kBitcast = 5,
    kSelect = 8,
    kAdd = 9,
    kSub = 10,
    kMul = 11,
    kDiv = 12,
    kRem = 13,
    kLogit = 49,
    kDscore = 50,
    kDtable = 51,
    kExpect = 52,
  };

  int code;
  ValueType type;
  uint32_t arguments[3];

  bool is_one() const { return code == kConstant && arguments[0] == 0x3f800000; }
  bool reads_a_table() const { return code == kLoad || code == kGather; }
  bool adds_to_a_table() const { return code == kDtable || code == kExpect; }
};

struct OpSignature {
  // Sets of `ValueType`s.
  static constexpr int kBools = 1, kIntegers = 6, kFloats = 8, kAny = 15;
  static constexpr int kBits = kBools | kIntegers, kNumbers = kIntegers | kFloats;

  const char* name;  // In kernels/common/score_mod/function_ops.cuh.
  int operands, types;
  int instructions = 1;   // Roughly. Those with branches count for more.
  bool compares = false;  // Then `types` are the operands', and the result is a bool.
};

// By opcode.
inline constexpr OpSignature kOpSignatures[] = {
    {"score", 0, OpSignature::kFloats, 0},
    {"constant", 0, OpSignature::kAny, 0},
    {"load", 0, OpSignature::kAny, 4},
    {"gather", 0, OpSignature::kAny, 8},
    {"cast", 1, OpSignature::kAny},
    {"bitcast", 1, OpSignature::kNumbers},
    {"round_to_bfloat16", 1, OpSignature::kFloats, 2},
    {"round_to_float16", 1, OpSignature::kFloats, 2},
    {"select", 3, OpSignature::kAny},
    {"add", 2, OpSignature::kNumbers},
    {"sub", 2, OpSignature::kNumbers},
    {"mul", 2, OpSignature::kNumbers},
    {"div", 2, OpSignature::kNumbers, 8},
    {"rem", 2, OpSignature::kNumbers, 100},
    {"neg", 1, OpSignature::kNumbers},
    {"abs", 1, OpSignature::kNumbers},
    {"sign", 1, OpSignature::kNumbers, 3},
    {"min", 2, OpSignature::kNumbers},
    {"max", 2, OpSignature::kNumbers},
    {"bit_and", 2, OpSignature::kBits},
    {"bit_or", 2, OpSignature::kBits},
    {"bit_xor", 2, OpSignature::kBits},
    {"bit_not", 1, OpSignature::kBits},
    {"shift_left", 2, OpSignature::kIntegers},
    {"shift_right", 2, OpSignature::kIntegers},
    {"population_count", 1, OpSignature::kIntegers},
    {"clz", 1, OpSignature::kIntegers},
    {"eq", 2, OpSignature::kAny, 1, true},
    {"ne", 2, OpSignature::kAny, 1, true},
    {"lt", 2, OpSignature::kAny, 1, true},
    {"le", 2, OpSignature::kAny, 1, true},
    {"exp", 1, OpSignature::kFloats, 2},
    {"exp2", 1, OpSignature::kFloats},
    {"expm1", 1, OpSignature::kFloats, 20},
    {"log", 1, OpSignature::kFloats, 20},
    {"log1p", 1, OpSignature::kFloats, 40},
    {"tanh", 1, OpSignature::kFloats},
    {"logistic", 1, OpSignature::kFloats, 4},
    {"pow", 2, OpSignature::kFloats, 100},
    {"sqrt", 1, OpSignature::kFloats, 6},
    {"rsqrt", 1, OpSignature::kFloats},
    {"cbrt", 1, OpSignature::kFloats, 12},
    {"sin", 1, OpSignature::kFloats, 14},
    {"cos", 1, OpSignature::kFloats, 6},
    {"floor", 1, OpSignature::kFloats},
    {"ceil", 1, OpSignature::kFloats},
    {"round_to_even", 1, OpSignature::kFloats},
    {"round_away", 1, OpSignature::kFloats, 4},
    {"erf", 1, OpSignature::kFloats, 24},
    {"logit", 1, OpSignature::kFloats, 0},
    {"dscore", 1, OpSignature::kFloats, 2},
    {"dtable", 2, OpSignature::kFloats, 4},
    {"expect", 2, OpSignature::kFloats, 4},
};
static_assert(std::size(kOpSignatures) == ScoreOp::kExpect + 1);

// Checked: every operand is an earlier operation of the right type.
struct ScoreFunction {
  static constexpr int kVersion = 1, kMaxOps = 1024 + 3;  // Three add up the rows' sums.

  std::vector<ScoreOp> ops;
  std::vector<TableAxis> axes;
  ScoreTables tables;
  std::vector<Region> gradient_regions;

  // For each operation, whether it has one of `codes` or goes into one that has.
  std::vector<bool> needed_by(std::initializer_list<int> codes) const {
    std::vector<bool> needed(ops.size());
    for (size_t index = ops.size(); index-- > 0;) {
      const ScoreOp& op = ops[index];
      if (!needed[index] && std::count(codes.begin(), codes.end(), op.code) == 0) continue;
      needed[index] = true;
      if (op.code == ScoreOp::kGather) needed[op.arguments[1]] = true;
      for (int each = 0; each < kOpSignatures[op.code].operands; ++each)
        needed[op.arguments[each]] = true;
    }
    return needed;
  }

  bool depends_on_score(int code) const {
    const std::vector<bool> needed = needed_by({code});
    for (size_t index = 0; index < ops.size(); ++index) {
      if (needed[index] && ops[index].code == ScoreOp::kScore) return true;
    }
    return false;
  }

  // Whether it only adds to the score.
  bool is_shift() const {
    for (const ScoreOp& op : ops) {
      if (op.code == ScoreOp::kDscore && !ops[op.arguments[0]].is_one()) return false;
    }
    return true;
  }

  bool sums_depend_on_score() const {
    return depends_on_score(ScoreOp::kDtable) || depends_on_score(ScoreOp::kExpect);
  }

  // Then the backward pass must keep a value for each pair beside P.
  bool is_nonlinear() const { return depends_on_score(ScoreOp::kDscore) || sums_depend_on_score(); }
};

}  // namespace fmha
