// Reads the tokens of the IR's text, and says where the text is wrong.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "base/message.h"

namespace plait {

// Spaces and comments are skipped before every token. The end of a line is not.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  // That of the next token.
  size_t position();
  bool at_end() { return position() == text_.size(); }
  // The next token's first character, or '\n' at the end of the text.
  char peek() { return at_end() ? '\n' : text_[at_]; }
  // Letters, digits and underscores; empty if something else comes next.
  std::string_view peek_word();
  // Whether the next token is a number that is written without a point or an exponent.
  bool at_integer();

  // A token that ends like a word must be the whole of that word.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  // `what` names the token in the error if it is missing. `also` are further characters that it may hold.
  std::string_view word(const char* what, std::string_view also = "");
  int64_t integer(int64_t least = std::numeric_limits<int64_t>::min(),
                  int64_t most = std::numeric_limits<int64_t>::max());
  double real();
  // Between double quotes, with \", \\ and \n.
  std::string string();

  // Calls `item` for each entry of a list with commas.
  template <typename Item>
  void list(std::string_view open, std::string_view close, Item item) {
    expect(open);
    if (accept(close)) return;
    do {
      item();
    } while (accept(","));
    expect(close);
  }

  // Throws std::invalid_argument, with the line and column of `position`.
  template <typename... Parts>
  [[noreturn]] void fail_at(size_t position, const Parts&... parts) const {
    refuse(place_of(position), ": ", parts..., ".");
  }
  template <typename... Parts>
  [[noreturn]] void fail(const Parts&... parts) {
    fail_at(position(), parts...);
  }

 private:
  std::string place_of(size_t position) const;
  std::string_view peek_run(std::string_view also);

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace plait
