// The PTX parser.
#include "ptx_emulator/parser.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/symbols.h"
#include "ptx_emulator/tokens.h"

namespace fmha::emulator {
namespace {

std::optional<Space> declared_space(std::string_view directive) {
  if (directive == ".shared") return Space::kShared;
  if (directive == ".local") return Space::kLocal;
  if (directive == ".const") return Space::kConstant;
  if (directive == ".global") return Space::kGlobal;
  return std::nullopt;
}

std::vector<std::string_view> split_at_dots(std::string_view opcode) {
  std::vector<std::string_view> words;
  for (size_t start = 0, end; start < opcode.size(); start = end + 1) {
    end = std::min(opcode.find('.', start), opcode.size());
    words.push_back(opcode.substr(start, end - start));
  }
  return words;
}

class Parser {
 public:
  Parser(std::string_view ptx, Kernel& kernel) : tokens_(ptx), kernel_(kernel), symbols_(kernel) {}

  std::vector<Statement> parse(std::string_view name) {
    try {
      find_entry(name);
      parse_heading();
      parse_body();
      symbols_.finish(statements_);
    } catch (const std::exception& error) {
      fail(error.what(), "\n  in ", kernel_.name, "\n  by PTX line ", tokens_.line());
    }
    return std::move(statements_);
  }

 private:
  // Declares the module's variables on the way.
  void find_entry(std::string_view name) {
    for (int depth = 0;;) {
      const std::string_view token = tokens_.next();
      if (token.empty()) fail("the module has no such entry");
      if (token == ".entry" && tokens_.accept(name)) return;
      depth += (token == "{" || token == "(") - (token == "}" || token == ")");
      if (depth > 0) continue;
      if (const auto space = declared_space(token)) parse_variable(*space);
    }
  }

  void parse_heading() {
    tokens_.expect("(");
    while (tokens_.accept(".param")) {
      parse_variable(Space::kParameter);
      tokens_.accept(",");
    }
    tokens_.expect(")");
    while (tokens_.peek() != "{" && !tokens_.peek().empty()) {
      const std::string_view directive = tokens_.next();
      if (directive != ".maxntid" && directive != ".reqntid") continue;
      kernel_.max_threads = tokens_.next_integer();
      while (tokens_.accept(",")) kernel_.max_threads *= tokens_.next_integer();
    }
  }

  void parse_body() {
    int depth = 0;
    do {
      if (tokens_.accept("{")) {
        ++depth, symbols_.open_scope();
      } else if (tokens_.accept("}")) {
        --depth, symbols_.close_scope();
      } else if (tokens_.peek().empty()) {
        fail("the entry has no end");
      } else if (tokens_.peek()[0] == '.') {
        parse_directive();
      } else if (!tokens_.accept(";")) {
        parse_statement_or_label();
      }
    } while (depth > 0);
    statements_.push_back({tokens_.line(), "}", follows_label_, std::nullopt, {"ret"}});
  }

  void parse_directive() {
    if (tokens_.peek() == ".loc") return tokens_.skip_line();
    const std::string_view directive = tokens_.next();
    if (directive == ".pragma") return tokens_.skip_past(";");
    if (const auto space = declared_space(directive)) return parse_variable(*space);
    if (directive.substr(0, 4) != ".reg") fail("unknown directive ", directive);
    // The type may follow without a blank.
    const Type type = type_of(directive == ".reg" ? tokens_.next() : directive.substr(4));
    do {
      const std::string_view name = tokens_.next();
      const bool is_family = tokens_.accept("<");
      if (is_family) tokens_.skip_past(">");
      symbols_.declare_register(name, type, is_family);
    } while (tokens_.accept(","));
  }

  static Type type_of(std::string_view directive) {
    const auto type = Type::named(directive.substr(1));
    if (!type) fail("unknown type ", directive);
    return *type;
  }

  void parse_variable(Space space) {
    const size_t alignment = tokens_.accept(".align") ? tokens_.next_integer() : 0;
    const size_t element_bytes = type_of(tokens_.next()).bytes();
    Variable variable{space, std::max(alignment, element_bytes), element_bytes};
    const std::string_view name = tokens_.next();
    while (tokens_.accept("[")) {
      variable.bytes *= tokens_.peek() == "]" ? 0 : tokens_.next_integer();
      tokens_.expect("]");
    }
    if (tokens_.accept("=")) {
      const bool is_list = tokens_.accept("{");
      do {
        // NVRTC keeps the host's constants. Those with addresses stay undeclared, so a use fails.
        if (tokens_.accept("generic")) return tokens_.skip_past(";");
        const Operand element = parse_term();
        const uint64_t bits =
            element_bytes == 8 ? element.value : kernel_.initial_slots[element.slot].words[0];
        for (size_t byte = 0; byte < element_bytes; ++byte) {
          variable.contents.push_back(bits >> 8 * byte);
        }
      } while (is_list && tokens_.accept(","));
      if (is_list) tokens_.expect("}");
      variable.bytes = std::max(variable.bytes, variable.contents.size());
    }
    symbols_.declare_variable(name, std::move(variable));
  }

  void parse_statement_or_label() {
    Statement statement{tokens_.line()};
    const char* const start = tokens_.peek().data();
    if (tokens_.accept("@")) statement.guard = parse_term();
    const std::string_view word = tokens_.next();
    if (tokens_.accept(":")) return parse_label(word);
    statement.words = split_at_dots(word);
    if (tokens_.peek() != ";") statement.operands = parse_operands();
    statement.text = {start, static_cast<size_t>(tokens_.peek().data() - start)};
    tokens_.expect(";");
    statement.is_branch_target = std::exchange(follows_label_, false);
    statements_.push_back(std::move(statement));
  }

  void parse_label(std::string_view name) {
    Operand targets{Operand::kLabel};
    if (tokens_.accept(".branchtargets")) {
      targets.kind = Operand::kList;
      targets.elements = parse_operands();
    } else {
      targets.value = statements_.size();
      follows_label_ = true;
    }
    symbols_.declare_label(name, std::move(targets));
  }

  std::vector<Operand> parse_operands() {
    std::vector<Operand> operands;
    do {
      operands.push_back(parse_operand());
    } while (tokens_.accept(","));
    return operands;
  }

  Operand parse_operand() {
    Operand group{Operand::kList};
    if (tokens_.accept("{")) {
      group.elements = parse_operands();
      tokens_.expect("}");
    } else if (tokens_.accept("[")) {
      group.kind = Operand::kAddress;
      group.elements = {parse_term()};
      while (tokens_.accept("+") || tokens_.peek() == "-") group.value += tokens_.next_integer();
      if (tokens_.accept(",")) group.elements.push_back(parse_operand());
      tokens_.expect("]");
    } else {
      Operand term = parse_term();
      if (!tokens_.accept("|")) return term;
      group.elements = {term, parse_term()};
    }
    return group;
  }

  Operand parse_term() {
    if (tokens_.accept("!")) {
      Operand predicate = parse_term();
      predicate.is_negated = true;
      return predicate;
    }
    const bool is_negative = tokens_.accept("-");
    const std::string_view token = tokens_.peek();
    if (token.empty() || !std::isdigit(static_cast<unsigned char>(token[0]))) {
      return symbols_.look_up(tokens_.next());
    }
    if (const auto real = parse_real(token)) {
      tokens_.next();
      const auto [wide, narrow] = *real;
      return symbols_.constant(wide ^ uint64_t{is_negative} << 63,
                               narrow ^ uint32_t{is_negative} << 31);
    }
    const uint64_t magnitude = tokens_.next_integer();
    const uint64_t value = is_negative ? -magnitude : magnitude;
    return symbols_.constant(value, value);
  }

  // The bits of a floating literal, as a double and as a float.
  static std::optional<std::pair<uint64_t, uint32_t>> parse_real(std::string_view token) {
    const int form = token.size() > 2 && token[0] == '0' ? std::tolower(token[1]) : 0;
    const auto bits = [&] { return std::stoull(std::string(token.substr(2)), nullptr, 16); };
    if (form == 'f') {
      const uint32_t narrow = bits();
      return std::pair(bit_cast<uint64_t>(double{bit_cast<float>(narrow)}), narrow);
    }
    if (form != 'd' && token.find('.') == token.npos) return std::nullopt;
    const double value = form == 'd' ? bit_cast<double>(bits()) : std::stod(std::string(token));
    return std::pair(bit_cast<uint64_t>(value), bit_cast<uint32_t>(static_cast<float>(value)));
  }

  Tokens tokens_;
  Kernel& kernel_;
  Symbols symbols_;
  std::vector<Statement> statements_;
  bool follows_label_ = false;
};

}  // namespace

std::vector<Statement> parse_entry(std::string_view ptx, std::string_view name, Kernel& kernel) {
  return Parser(ptx, kernel).parse(name);
}

}  // namespace fmha::emulator
