// The PTX tokenizer.
#include "ptx_emulator/tokens.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <utility>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {
namespace {

bool is_word_character(unsigned char character) {
  return std::isalnum(character) || character == '_' || character == '.' || character == '%' ||
         character == '$';
}

}  // namespace

void Tokens::skip_blanks_and_comments() {
  while (!rest_.empty()) {
    size_t length = 1;
    if (rest_.substr(0, 2) == "//") {
      length = std::min(rest_.find('\n'), rest_.size());
    } else if (rest_.substr(0, 2) == "/*") {
      length = std::min(rest_.find("*/"), rest_.size() - 2) + 2;
    } else if (!std::isspace(static_cast<unsigned char>(rest_[0]))) {
      return;
    }
    line_ += std::count(rest_.begin(), rest_.begin() + length, '\n');
    rest_.remove_prefix(length);
  }
}

std::string_view Tokens::next() {
  skip_blanks_and_comments();
  size_t length = 0;
  while (length < rest_.size()) {
    if (is_word_character(rest_[length])) {
      ++length;
    } else if (rest_.substr(length, 2) == "::") {
      length += 2;
    } else {
      break;
    }
  }
  const std::string_view token = rest_.substr(0, std::max<size_t>(length, 1));
  rest_.remove_prefix(token.size());
  return std::exchange(current_, token);
}

bool Tokens::accept(std::string_view token) {
  if (current_ != token) return false;
  next();
  return true;
}

void Tokens::expect(std::string_view token) {
  if (!accept(token)) fail("expected '", token, "' before '", current_, "'");
}

int64_t Tokens::next_integer() {
  const bool is_negative = accept("-");
  const std::string digits(next());
  if (!std::isdigit(static_cast<unsigned char>(digits[0]))) fail("'", digits, "' is no integer");
  const uint64_t magnitude = std::stoull(digits, nullptr, 0);
  return is_negative ? -magnitude : magnitude;
}

void Tokens::skip_past(std::string_view token) {
  while (!accept(token)) {
    if (next().empty()) fail("expected '", token, "' before the end");
  }
}

void Tokens::skip_line() {
  rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
  next();
}

}  // namespace fmha::emulator
