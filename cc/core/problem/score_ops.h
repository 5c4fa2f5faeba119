// The operations of a user's score function. Only the host sees them, and writes CUDA from them.
#pragma once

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
    kLogit = 49,
    kDscore = 50,
    kDtable = 51,
  };

  int code;
  ValueType type;
  uint32_t arguments[3];

  bool reads_a_table() const { return code == kLoad || code == kGather; }
};

struct OpSignature {
  // Sets of `ValueType`s.
  static constexpr int kBools = 1, kIntegers = 6, kFloats = 8, kAny = 15;
  static constexpr int kBits = kBools | kIntegers, kNumbers = kIntegers | kFloats;

  const char* name;  // In kernels/common/score_mod/function_ops.cuh.
  int operands, types;
  bool compares = false;  // Then `types` are the operands', and the result is a bool.
};

// By opcode.
inline constexpr OpSignature kOpSignatures[] = {
    {"score", 0, OpSignature::kFloats},
    {"constant", 0, OpSignature::kAny},
    {"load", 0, OpSignature::kAny},
    {"gather", 0, OpSignature::kAny},
    {"cast", 1, OpSignature::kAny},
    {"bitcast", 1, OpSignature::kNumbers},
    {"round_to_bfloat16", 1, OpSignature::kFloats},
    {"round_to_float16", 1, OpSignature::kFloats},
    {"select", 3, OpSignature::kAny},
    {"add", 2, OpSignature::kNumbers},
    {"sub", 2, OpSignature::kNumbers},
    {"mul", 2, OpSignature::kNumbers},
    {"div", 2, OpSignature::kNumbers},
    {"rem", 2, OpSignature::kNumbers},
    {"neg", 1, OpSignature::kNumbers},
    {"abs", 1, OpSignature::kNumbers},
    {"sign", 1, OpSignature::kNumbers},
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
    {"eq", 2, OpSignature::kAny, true},
    {"ne", 2, OpSignature::kAny, true},
    {"lt", 2, OpSignature::kAny, true},
    {"le", 2, OpSignature::kAny, true},
    {"exp", 1, OpSignature::kFloats},
    {"exp2", 1, OpSignature::kFloats},
    {"expm1", 1, OpSignature::kFloats},
    {"log", 1, OpSignature::kFloats},
    {"log1p", 1, OpSignature::kFloats},
    {"tanh", 1, OpSignature::kFloats},
    {"logistic", 1, OpSignature::kFloats},
    {"pow", 2, OpSignature::kFloats},
    {"sqrt", 1, OpSignature::kFloats},
    {"rsqrt", 1, OpSignature::kFloats},
    {"cbrt", 1, OpSignature::kFloats},
    {"sin", 1, OpSignature::kFloats},
    {"cos", 1, OpSignature::kFloats},
    {"floor", 1, OpSignature::kFloats},
    {"ceil", 1, OpSignature::kFloats},
    {"round_to_even", 1, OpSignature::kFloats},
    {"round_away", 1, OpSignature::kFloats},
    {"erf", 1, OpSignature::kFloats},
    {"logit", 1, OpSignature::kFloats},
    {"dscore", 1, OpSignature::kFloats},
    {"dtable", 2, OpSignature::kFloats},
};
static_assert(std::size(kOpSignatures) == ScoreOp::kDtable + 1);

// Checked: every operand is an earlier operation of the right type.
struct ScoreFunction {
  static constexpr int kVersion = 1, kMaxOps = 1024;

  std::vector<ScoreOp> ops;
  std::vector<TableAxis> axes;
  ScoreTables tables;
  std::vector<Region> gradient_regions;

  // Whether a derivative depends on the score, which the backward pass must then keep beside P.
  bool is_nonlinear() const {
    std::vector<bool> needs_score;
    for (const ScoreOp& op : ops) {
      bool needs = op.code == ScoreOp::kScore;
      if (op.code == ScoreOp::kGather) needs = needs_score[op.arguments[1]];
      for (int index = 0; index < kOpSignatures[op.code].operands; ++index)
        needs = needs || needs_score[op.arguments[index]];
      if (needs && op.code >= ScoreOp::kDscore) return true;
      needs_score.push_back(needs);
    }
    return false;
  }
};

}  // namespace fmha
