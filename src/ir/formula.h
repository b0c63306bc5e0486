// The body of a fused op: float32 arithmetic on rows, in single assignment.
//
// All its terms have the same leading dimensions, and each has its own width along the last. A term of width 1
// broadcasts. x * rsqrt(mean(x * x, -1)) is: load x; mul; row_sum; div by a number; rsqrt; mul.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/primitive.h"
#include "sharding/sharding.h"

namespace plait {

// A last dimension.
struct Width {
  int64_t size = 1;
  Tiling tiling{};

  bool operator==(const Width&) const = default;
};

struct Term {
  Primitive op;
  // Earlier terms.
  std::array<int, 3> inputs{-1, -1, -1};
  // In `Formula::widths`. A column sum has its input's.
  int width = 0;
  // Which operand or scalar, or the constant.
  int index = 0;
  double value = 0;
};

struct Formula {
  Shape leading;
  Sharding leading_sharding;
  std::vector<Width> widths;
  std::vector<Term> terms;
  // The term for each of the node's results.
  std::vector<int> results;
  // Whether any term cares where a row ends. If none does, the dimensions may be walked in any order.
  bool by_rows = false;
};

// Such as "load0 mul(0,0) row_sum(1) -> 2".
std::string to_string(const Formula& formula);

}  // namespace plait
