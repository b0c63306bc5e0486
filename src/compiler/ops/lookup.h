#pragma once

// How indices pick from a table, for the rules and for the kernels.

#include "compiler/ops/op.h"

namespace plait {

// It describes a read, such as table[indices], and also a write to the same places.
struct Lookup {
  struct Index {
    // Of the table.
    int64_t dim;
    Slot slot;
  };

  Slot table;
  std::vector<Index> indices;
  // The shape that the indices broadcast to, and where its dimensions start among the picked elements'.
  Shape shape;
  int64_t start = 0;
  // The table's other dimensions. In a gather or a scatter there are none, since the index has them too.
  Shape kept;
  bool has_mask = false;

  // For an embedding, and for ops with `self` and either a list of `indices`, or `dim` and `index`.
  explicit Lookup(const Op& op);

  // Where the i-th kept dimension lands, counted from the end.
  int64_t place_of_kept(int64_t i) const { return i - std::ssize(kept) - (i < start ? std::ssize(shape) : 0); }
  // Whether moving the picked elements costs less than gathering the table.
  bool picks_few() const;
};

// Whether ATen has the kernels that split lookups need.
bool can_be_picked(DType dtype);

}  // namespace plait
