// Writes a score function as CUDA, for kernels/common/score_mod/function.cuh. All text is from this
// file: a call brings only numbers.
#include "runtime/score_function.h"

#include <algorithm>
#include <sstream>
#include <string>

#include "runtime/nvrtc/compiled_kernel.h"

namespace fmha {
namespace {

constexpr const char* kTypeNames[] = {"bool", "int", "uint32_t", "float"};

// How many of a lane's pairs get a copy of the `needed` operations, or 0 for all. ptxas's time
// grows much faster than the code, so a long function runs in a loop. Its step is as wide as that
// allows, since the pairs hide each other's latency: one at a time takes twice as long as four.
int pairs_per_step(const std::vector<ScoreOp>& ops, const std::vector<bool>& needed) {
  constexpr int kMaxInPair = 80, kMaxInStep = 2560;  // Instructions.
  int instructions = 0;
  for (size_t index = 0; index < ops.size(); ++index) {
    const ScoreOp& op = ops[index];
    if (!needed[index]) continue;
    if (op.type != ValueType::kFloat32 && (op.code == ScoreOp::kDiv || op.code == ScoreOp::kRem)) {
      instructions += ops[op.arguments[1]].code == ScoreOp::kConstant ? 6 : 24;
    } else {
      instructions += kOpSignatures[op.code].instructions;
    }
  }
  if (instructions <= kMaxInPair) return 0;
  int pairs = 8;
  while (pairs > 1 && pairs * instructions > kMaxInStep) pairs /= 2;
  return pairs;
}

class Writer {
 public:
  Writer(const ScoreFunction& function, bool is_backward, bool has_tangents, bool is_reproducible)
      : function_(function),
        ops_(function.ops),
        keeps_score_(is_backward && function.sums_depend_on_score()),
        keeps_derivative_(has_tangents ||
                          (is_backward && !keeps_score_ && function.is_nonlinear())) {
    text_ << std::boolalpha << "struct Function {\n"
          << "  static constexpr bool kKeepsScore = " << keeps_score_ << ";\n"
          << "  static constexpr bool kKeepsDerivative = " << keeps_derivative_ << ";\n"
          << "  static constexpr bool kIsReproducible = " << is_reproducible << ";\n";
    write_reads(is_backward ? TableAxis::kQuery : TableAxis::kKey);
    write_logit();
    if (is_backward) write_differentiate(), write_weigh();
    text_ << "};\n";
  }

  std::string text() const { return text_.str(); }

 private:
  const ScoreOp& only(int code) const {
    return *std::find_if(ops_.begin(), ops_.end(),
                         [&](const ScoreOp& op) { return op.code == code; });
  }

  static const char* type_of(const ScoreOp& op) { return kTypeNames[int(op.type)]; }

  // `column_axis` runs along a fragment's columns, as distances do.
  void write_reads(TableAxis column_axis) {
    std::string names;
    bool has_early_read = false;
    for (uint32_t index = 0; index < ops_.size(); ++index) {
      const ScoreOp& op = ops_[index];
      if (!op.reads_a_table()) continue;
      const TableAxis axis = function_.axes[op.arguments[0]];
      const bool is_load = op.code == ScoreOp::kLoad;
      const bool is_early =
          is_load && !has_early_read && (axis == column_axis || axis == TableAxis::kDistance);
      const auto is_in = [&](int code) {
        return std::any_of(ops_.begin(), ops_.end(), [&](const ScoreOp& other) {
          return other.code == code && other.arguments[0] == index;
        });
      };
      has_early_read |= is_early;
      text_ << "  using Read" << index << " = score_mod::Read<" << index << ", " << op.arguments[0]
            << ", TableAxis(" << int(axis) << "), " << (is_load ? int(op.arguments[1]) : -1) << ", "
            << is_early << ", " << is_in(ScoreOp::kDtable) << ", " << is_in(ScoreOp::kExpect)
            << ">;\n";
      names += (names.empty() ? "Read" : ", Read") + std::to_string(index);
    }
    text_ << "  using Reads = score_mod::Reads<" << names << ">;\n";
  }

  // Writes a member function up to its results, and before it its pairs per step.
  void start(const char* step_name, const char* signature, const std::vector<bool>& needed) {
    text_ << "  static constexpr int " << step_name << " = " << pairs_per_step(ops_, needed)
          << ";\n  template <class Pair>\n  static FMHA_DEVICE float " << signature << " {\n";
    for (size_t index = 0; index < ops_.size(); ++index) {
      const ScoreOp& op = ops_[index];
      if (!needed[index] || op.code >= ScoreOp::kLogit) continue;
      const bool is_product = op.code == ScoreOp::kScore ||
                              (op.code == ScoreOp::kMul && op.type == ValueType::kFloat32);
      // At each cast NVRTC would follow initialisers along every path, in exponential time.
      text_ << "    " << (is_product ? "op::Product" : type_of(op)) << " v" << index << ";\n"
            << "    v" << index << " = ";
      write_value(index);
      text_ << ";\n";
    }
  }

  void write_value(size_t index) {
    const ScoreOp& op = ops_[index];
    const OpSignature& signature = kOpSignatures[op.code];
    if (op.code == ScoreOp::kScore) {
      text_ << "score";
    } else if (op.code == ScoreOp::kConstant) {
      text_ << "op::from_bits<" << type_of(op) << ">(" << op.arguments[0] << "u)";
    } else if (op.reads_a_table()) {
      text_ << "pair.template " << signature.name << "<" << type_of(op) << ", Read" << index
            << ">(";
      if (op.code == ScoreOp::kGather) text_ << "v" << op.arguments[1];
      text_ << ")";
    } else {
      text_ << "op::" << signature.name;
      if (op.code == ScoreOp::kCast || op.code == ScoreOp::kBitcast)
        text_ << "<" << type_of(op) << ">";
      // Only sums take a product before it is rounded.
      const bool fuses = op.code == ScoreOp::kAdd || op.code == ScoreOp::kSub;
      for (int each = 0; each < signature.operands; ++each) {
        const uint32_t operand = op.arguments[each];
        text_ << (each == 0 ? "(" : ", ") << (fuses ? "" : type_of(ops_[operand])) << "(v"
              << operand << ")";
      }
      text_ << ")";
    }
  }

  void write_logit() {
    if (keeps_derivative_) {
      start("kLogitsPerStep", "logit(op::Product score, const Pair& pair, float& derivative)",
            function_.needed_by({ScoreOp::kLogit, ScoreOp::kDscore}));
      text_ << "    derivative = v" << only(ScoreOp::kDscore).arguments[0] << ";\n";
    } else {
      start("kLogitsPerStep", "logit(op::Product score, const Pair& pair)",
            function_.needed_by({ScoreOp::kLogit}));
    }
    text_ << "    return v" << only(ScoreOp::kLogit).arguments[0] << ";\n  }\n";
  }

  void write_differentiate() {
    start("kGradientsPerStep",
          keeps_score_ ? "differentiate(float gradient, const Pair& pair, op::Product score)"
                       : "differentiate(float gradient, const Pair& pair)",
          keeps_derivative_ ? function_.needed_by({ScoreOp::kDtable})
                            : function_.needed_by({ScoreOp::kDtable, ScoreOp::kDscore}));
    write_sums(ScoreOp::kDtable);
    const uint32_t dscore = only(ScoreOp::kDscore).arguments[0];
    text_ << "    return " << (keeps_derivative_ ? "gradient" : chained(dscore)) << ";\n  }\n";
  }

  void write_weigh() {
    start("kExpectationsPerStep",
          keeps_score_ ? "weigh(float prob, const Pair& pair, op::Product score)"
                       : "weigh(float prob, const Pair& pair)",
          function_.needed_by({ScoreOp::kExpect}));
    write_sums(ScoreOp::kExpect);
    text_ << "    return prob;\n  }\n";
  }

  void write_sums(int code) {
    for (const ScoreOp& op : ops_) {
      if (op.code != code) continue;
      const ScoreOp& read = ops_[op.arguments[0]];
      text_ << "    pair.template add_gradient<Read" << op.arguments[0] << ">("
            << (code == ScoreOp::kExpect ? "prob * float(v" + std::to_string(op.arguments[1]) + ")"
                                         : chained(op.arguments[1]));
      if (read.code == ScoreOp::kGather) text_ << ", v" << read.arguments[1];
      text_ << ");\n";
    }
  }

  std::string chained(uint32_t derivative) const {
    if (ops_[derivative].is_one()) return "gradient";
    return "op::chain(gradient, v" + std::to_string(derivative) + ")";
  }

  const ScoreFunction& function_;
  const std::vector<ScoreOp>& ops_;
  const bool keeps_score_, keeps_derivative_;
  std::ostringstream text_;
};

// The kernels of one family, with a call's function.
class Program {
 public:
  Program(const ForwardProblem& problem, const std::string& folder, const Variant& variant) {
    const std::string family = "fmha::" + std::string(folder).replace(folder.find('/'), 1, "_");
    const bool is_backward = folder.find("backward") != folder.npos;
    const std::string pass = is_backward ? "backward" : "forward";
    const Writer writer(*problem.options.function, is_backward, problem.tangents.query,
                        is_backward && problem.reproducible);
    const char* const element = problem.input_type == DataType::kFloat16 ? "Float16" : "Bfloat16";
    source_ = "#include \"kernels/" + folder + "/kernel.cuh\"\nnamespace fmha {\n" + writer.text() +
              "}\n";
    start_of_name_ = family + "::attention_" + pass + "<fmha::WithFunction<" + family +
                     "::Config<fmha::" + element + ", " + family + "_variants::" + variant.name;
  }

  // `last_arguments` are those of the family's `Config` after its variant.
  Status compile(const char* last_arguments, const Device& device, KernelImage* image) const {
    const std::string kernel = start_of_name_ + last_arguments + ">, fmha::Function>>";
    return compiled_kernel(source_, kernel, device, &image->function);
  }

 private:
  std::string source_, start_of_name_;
};

}  // namespace

Status compile_in(const ForwardProblem& problem, const char* folder, const Device& device,
                  Instance* kernel) {
  if (!problem.options.function) return {};
  const Program program(problem, folder, *kernel->variant);
  // A retry needs this one in any case.
  FMHA_RETURN_IF_FAILED(program.compile(", false", device, &kernel->image));
  if (kernel->has_inference_kernel && !problem.needs_residuals())
    return program.compile(", true", device, &kernel->inference_image);
  kernel->inference_image = kernel->image;
  return {};
}

Status compile_in(const BackwardProblem& problem, const char* folder, const Device& device,
                  Instance* kernel) {
  if (!problem.forward.options.function) return {};
  return Program(problem.forward, folder, *kernel->variant).compile("", device, &kernel->image);
}

}  // namespace fmha
