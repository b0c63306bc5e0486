// How one device goes through the tensors of a fusion body, given their strides. Both back ends run by it, and
// estimates read the results' layouts from it.
#pragma once

#include <span>

#include "ir/fusion_body.h"

namespace plait {

// Of one device's shard.
struct Geometry {
  Shape sizes;
  Shape strides;

  bool operator==(const Geometry&) const = default;
};

struct Walk {
  struct Op {
    // Along `sizes`, for an op that has strides.
    Shape strides{};
    // For an index or a random number: that of the device's first element.
    int64_t first_index = 0;
    int64_t columns = 1;
    // Whether its value may differ along a row.
    bool varies = false;
    // For a load or a result: its place among the body's operands or results.
    int tensor = -1;
  };

  // The fewest dimensions, the outermost first, and at least two. Memory is walked, and results are laid out, in
  // the order of the largest operand. The last is the widest row, if the body is by rows.
  Shape sizes;
  std::vector<Op> ops;
  std::vector<Geometry> results;
  bool by_rows = false;

  Walk(const FusionBody& body, std::span<const Geometry> operands, std::span<const Shape> result_shapes,
       int64_t device);

  bool is_empty() const { return product(sizes) == 0; }
  int64_t row_count() const { return product({sizes.begin(), sizes.end() - 1}); }
};

}  // namespace plait
