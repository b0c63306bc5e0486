// The rows that a fusion group walks, as the finest dimensions that any of its tensors has.
//
// A group that starts from [64, 8] has one row dimension, 0. When it reads through a reshape from [4, 16, 8], that
// is cut into 1 and 2, and the two tensors' maps are {{1, 2}} and {{1}, {2}}.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace plait {

class RowSpace {
 public:
  explicit RowSpace(const Value& first);

  const RowMap& first_map() const { return first_; }
  int64_t row_count() const { return row_count_; }
  // Whether a tensor with this map has every row, and so does not broadcast.
  bool is_full(const RowMap& map) const;
  bool same(const RowMap& a, const RowMap& b) const { return finest(a) == finest(b); }
  // The map of the tensor that has the same rows in the same order, and this shape. It may cut dimensions.
  std::optional<RowMap> reshaped(const RowMap& map, const Shape& shape);
  RowMap finest(const RowMap& map) const;

  // Gives the body its rows, and its ops their final numbers for them.
  void number_rows(FusionBody& body) const;

 private:
  struct Dim {
    SubDim extent;
    // The two that it has been cut into, if it has.
    Shape parts{};
  };

  bool cut(int64_t dim, int64_t major_size);
  void append_finest(Shape& dims, int64_t dim) const;

  std::vector<Dim> dims_;
  RowMap first_;
  int64_t row_count_ = 1;
};

}  // namespace plait
