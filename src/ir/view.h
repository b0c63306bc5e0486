// Reads a strided view as a function of the tensor that it views.
//
// With a base of shape [4, 6], the view of sizes [2, 4], strides [1, 6] and offset 3 is base[:, 3:5].T. In general
// it is: put the base's dimensions in memory order, reshape to a grid, slice a window, reshape, permute, expand.
#pragma once

#include <optional>

#include "base/shape.h"

namespace plait {

struct ViewPath {
  Shape memory_order;
  Shape grid;
  // One entry a dimension of the grid.
  Shape window;
  Shape starts;
  Shape steps;
  // The view's sizes with the larger strides first, and 1 where it repeats elements.
  Shape packed;
  // Takes `packed` to the view's own order.
  Shape order;
};

// The dimensions by falling stride. Those of size 1, and those that repeat elements, keep their places.
Shape stride_order(const Shape& sizes, const Shape& strides);
Shape contiguous_strides(const Shape& sizes);

// How many leading dimensions of a contiguous base a view takes as they are, with the rest of it within one row.
size_t shared_leading_dims(const Shape& base, const Shape& sizes, const Shape& strides, int64_t offset);

// The base is dense, and the view has elements. Gives nothing if the view's dimensions overlap or interleave.
std::optional<ViewPath> decode_view(const Shape& base_sizes, const Shape& base_strides, const Shape& sizes,
                                    const Shape& strides, int64_t offset);

}  // namespace plait
