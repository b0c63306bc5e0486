// Building the text of errors, and the assertion for plait's own invariants.
#pragma once

#include <array>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace plait {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename Items, typename Format>
std::string join(const Items& items, const char* separator, Format format) {
  std::ostringstream out;
  const char* before = "";
  for (const auto& item : items) {
    out << before << format(item);
    before = separator;
  }
  return out.str();
}

template <typename Items>
std::string join(const Items& items, const char* separator = ", ") {
  return join(items, separator, [](const auto& item) { return item; });
}

// "[8, 128]"
template <typename Items>
std::string bracketed(const Items& items) {
  return concat("[", join(items), "]");
}

// "1 entry", "2 entries"
inline std::string counted(size_t count, const char* one, const char* many) {
  return concat(count, " ", count == 1 ? one : many);
}

// "1.5 MiB"
inline std::string in_units(int64_t bytes) {
  constexpr std::array names{"KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < names.size(); ++unit) size /= 1024;
  return bytes < 1024 ? concat(bytes, " B") : concat(std::fixed, std::setprecision(1), size, " ", names[unit]);
}

// Reports a mistake of the user's. Python sees a ValueError.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

}  // namespace plait

#define PLAIT_ASSERT(condition, ...)                                                                            \
  do {                                                                                                          \
    if (!(condition)) [[unlikely]] {                                                                            \
      throw std::logic_error(::plait::concat("plait has a bug: ", #condition __VA_OPT__(, ": ", __VA_ARGS__))); \
    }                                                                                                           \
  } while (false)
