#pragma once

#include "compiler/target.h"
#include "ir/graph.h"

namespace plait {

// Joins pointwise ops, casts, row reductions and sums over rows into plait::fused nodes, each one pass over memory.
// Norms, softmaxes and losses are first written as such ops. Takes a partitioned program; its values keep their
// ids.
//
//   %1 = exp(%0); %2 = reshape(%1); %3 = neg(%2)   becomes   %3 = fused(%0)
Graph fuse(Graph program, const Platform& platform);

}  // namespace plait
