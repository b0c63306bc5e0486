#pragma once

#include "ir/graph.h"

namespace plait {

// Autograd pads the gradient of each slice with zeros, and adds up the whole tensors. A loop over positions then
// takes time and memory for the square of their number. This adds each gradient to its own part of the sum:
//
//   %s2 = add(%s, update_slice(full(0), %g))   becomes   %s2 = update_slice(%s, add(slice(%s), %g))
Graph add_slices_in_place(Graph program);

}  // namespace plait
