// The memory behind a partitioned program's values and kernels, on the device with the largest shards.
#pragma once

#include "compiler/target.h"
#include "ir/graph.h"

namespace plait {

struct Footprint {
  Footprint(const Graph& program, const Platform& platform);

  // By value: the one whose buffer it is a view of, or itself.
  Shape owner;
  // By value: the most that a buffer for it takes.
  Shape bytes;
  // By node: whether it is a reshape that copies; what its kernel takes beside its operands and results; and what
  // more it may take, in a library whose ways are not known.
  std::vector<bool> copies;
  Shape workspace;
  Shape allowance;
};

}  // namespace plait
