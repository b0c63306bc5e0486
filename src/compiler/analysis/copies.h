#pragma once

#include "ir/graph.h"

namespace plait {

// By node: whether it is a reshape that cannot be a view of its operand's memory, and so is a kernel that copies.
// It follows the strides that kernels give their results, from inputs that are contiguous.
std::vector<bool> copying_reshapes(const Graph& program);

}  // namespace plait
