#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace plait {

using Shape = std::vector<int64_t>;

inline int64_t product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// 0, 1, ..., count - 1
inline Shape iota(size_t count) {
  Shape values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

inline Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (int64_t from : order) result.push_back(values[from]);
  return result;
}

inline Shape inverse_permutation(const Shape& order) {
  Shape inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return inverse;
}

// Steps `index` through `shape` in row-major order. Returns false after the last element.
inline bool advance_index(Shape& index, const Shape& shape) {
  for (size_t d = shape.size(); d-- > 0;) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

}  // namespace plait
