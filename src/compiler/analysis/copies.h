#pragma once

#include "ir/graph.h"
#include "ir/walk.h"

namespace plait {

struct ShardLayouts {
  // By value: its largest shard.
  std::vector<Geometry> shards;
  // By node: whether it is a reshape that cannot be a view of its operand's memory, and so is a kernel that copies.
  std::vector<bool> copies;
};

// Follows the strides that kernels give their results, from inputs that are contiguous.
ShardLayouts follow_strides(const Graph& program);

}  // namespace plait
