#include <algorithm>
#include <unordered_set>

#include "base/message.h"
#include "sharding/hlo.h"

namespace plait {
namespace {

constexpr size_t kMaxRank = 64;
constexpr size_t kMaxLength = 16 << 20;

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  TileGrid parse() {
    if (text_.size() > kMaxLength) fail(kMaxLength, "the text is longer than ", kMaxLength, " characters");
    expect("{");
    TileGrid grid;
    if (accept("maximal")) {
      expect("device");
      expect("=");
      grid.devices = {number()};
    } else if (accept("devices")) {
      expect("=");
      grid = tiled();
    } else if (!accept("replicated")) {
      fail(at_, "expected 'replicated', 'devices=' or 'maximal device='");
    }
    expect("}");
    if (skip_space() != text_.size()) fail(at_, "expected the end of the text");
    return grid;
  }

 private:
  template <typename... Parts>
  [[noreturn]] void fail(size_t position, const Parts&... parts) const {
    std::string near(text_.substr(position, 20));
    std::ranges::replace_if(near, [](char c) { return c < ' ' || c > '~'; }, '?');
    refuse("bad sharding string at position ", position, near.empty() ? " (the end)" : concat(" ('", near, "')"),
           ": ", parts..., ". A good one reads like {devices=[2,2]0,1,2,3}.");
  }

  size_t skip_space() {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    return at_;
  }

  bool accept(std::string_view word) {
    if (!text_.substr(skip_space()).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) fail(at_, "expected '", word, "'");
  }

  int64_t number() {
    const size_t start = skip_space();
    int64_t value = 0;
    for (; at_ < text_.size() && text_[at_] >= '0' && text_[at_] <= '9'; ++at_) {
      value = value * 10 + (text_[at_] - '0');
      if (value > kMaxParsedDevices) fail(start, "the number is above the limit of ", kMaxParsedDevices);
    }
    if (at_ == start) fail(start, "expected a number");
    return value;
  }

  Shape numbers(std::string_view open, std::string_view close) {
    expect(open);
    Shape values;
    do {
      if (values.size() == kMaxRank) fail(at_, "more than ", kMaxRank, " dimensions");
      values.push_back(number());
    } while (accept(","));
    expect(close);
    return values;
  }

  Shape sizes() {
    const size_t start = skip_space();
    const Shape values = numbers("[", "]");
    int64_t total = 1;
    for (const int64_t size : values) {
      if (size == 0) fail(start, "a size cannot be 0");
      total *= size;
      if (total > kMaxParsedDevices) fail(start, "more than ", kMaxParsedDevices, " devices");
    }
    return values;
  }

  Shape listed_devices(int64_t count) {
    Shape devices;
    std::unordered_set<int64_t> seen;
    do {
      const size_t start = skip_space();
      if (std::ssize(devices) == count) fail(start, "more devices than the grid's ", count);
      devices.push_back(number());
      if (!seen.insert(devices.back()).second) fail(start, "device ", devices.back(), " is listed twice");
    } while (accept(","));
    if (std::ssize(devices) < count) fail(at_, "the grid needs ", count, " devices, but lists ", devices.size());
    return devices;
  }

  Shape iota_devices(int64_t count) {
    size_t start = skip_space();
    const Shape shape = sizes();
    if (product(shape) != count) fail(start, "the grid needs ", count, " devices, but this makes ", product(shape));
    start = skip_space();
    const Shape order = accept("T") ? numbers("(", ")") : iota(shape.size());
    if (!std::ranges::is_permutation(order, iota(shape.size()))) {
      fail(start, "T(...) must hold each of 0 to ", shape.size() - 1, " once");
    }
    Axes natural;
    int64_t stride = count;
    for (const int64_t size : shape) natural.push_back({stride /= size, size});
    Axes digits;
    for (const int64_t d : order) digits.push_back(natural[d]);
    digits = joined(digits);
    Shape devices = iota(count);
    for (int64_t& device : devices) device = with_tile_index(digits, 0, device);
    return devices;
  }

  TileGrid tiled() {
    TileGrid grid{sizes(), {}};
    const int64_t count = product(grid.tiles);
    grid.devices = accept("<=") ? iota_devices(count) : listed_devices(count);
    if (accept("last_tile_dim_replicate")) grid.tiles.pop_back();
    return grid;
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

TileGrid parse_hlo(std::string_view text) { return Parser(text).parse(); }

}  // namespace plait
