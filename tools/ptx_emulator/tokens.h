// Cuts PTX into words and punctuation.
#pragma once

#include <cstdint>
#include <string_view>

namespace fmha::emulator {

// Dots and double colons stay within a word, so a whole opcode is one token.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  // Empty at the end.
  std::string_view peek() const { return current_; }
  int line() const { return line_; }

  std::string_view next();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  int64_t next_integer();
  void skip_past(std::string_view token);
  // Drops the rest of the current token's line.
  void skip_line();

 private:
  void skip_blanks_and_comments();

  std::string_view rest_, current_;
  int line_ = 1;
};

}  // namespace fmha::emulator
