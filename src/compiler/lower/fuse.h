#pragma once

#include "ir/graph.h"

namespace plait {

// Joins chains of pointwise ops and row reductions into plait::fused nodes, each one pass over memory.
//
// A chain is held back until something else needs one of its results. That brings together ops that were recorded
// far apart, such as the steps of one parameter's update in an optimizer that goes op by op over all of them.
// Takes a partitioned program.
Graph fuse(Graph program);

}  // namespace plait
