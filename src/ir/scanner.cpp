#include "ir/scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace plait {
namespace {

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

}  // namespace

size_t Scanner::position() {
  at_ = std::min(text_.find_first_not_of(" \t\r", at_), text_.size());
  if (at_ < text_.size() && text_[at_] == '#') at_ = std::min(text_.find('\n', at_), text_.size());
  return at_;
}

std::string_view Scanner::peek_run(std::string_view also) {
  size_t end = position();
  while (end < text_.size() && (is_word_character(text_[end]) || also.find(text_[end]) != std::string_view::npos))
    ++end;
  return text_.substr(at_, end - at_);
}

std::string_view Scanner::peek_word() { return peek_run(""); }

bool Scanner::at_integer() {
  const std::string_view token = peek_run("-.");
  return !token.empty() && token.find_first_not_of("-0123456789") == std::string_view::npos;
}

bool Scanner::accept(std::string_view token) {
  if (is_word_character(token.back()) ? peek_word() != token : !text_.substr(position()).starts_with(token))
    return false;
  at_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) fail("expected '", token, "'");
}

std::string_view Scanner::word(const char* what, std::string_view also) {
  const std::string_view found = peek_run(also);
  if (found.empty()) fail("expected ", what);
  at_ += found.size();
  return found;
}

int64_t Scanner::integer(int64_t least, int64_t most) {
  const std::string_view rest = text_.substr(position());
  int64_t value = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  if (error == std::errc::invalid_argument) fail("expected an integer");
  if (error != std::errc() || value < least || value > most) fail("expected an integer from ", least, " to ", most);
  at_ += end - rest.data();
  return value;
}

double Scanner::real() {
  const std::string_view rest = text_.substr(position());
  double value = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  if (error != std::errc()) fail("expected a number");
  at_ += end - rest.data();
  return value;
}

std::string Scanner::string() {
  const size_t start = position();
  expect("\"");
  std::string value;
  for (; at_ < text_.size() && text_[at_] != '"' && text_[at_] != '\n'; ++at_) {
    const bool escaped = text_[at_] == '\\' && at_ + 1 < text_.size();
    if (escaped) ++at_;
    value += escaped && text_[at_] == 'n' ? '\n' : text_[at_];
  }
  if (!text_.substr(at_).starts_with('"')) fail_at(start, "the string has no end");
  ++at_;
  return value;
}

std::string Scanner::place_of(size_t position) const {
  const std::string_view before = text_.substr(0, position);
  const size_t line_start = before.rfind('\n') + 1;  // 0 on the first line
  return concat("line ", std::ranges::count(before, '\n') + 1, ", column ", position - line_start + 1);
}

}  // namespace plait
