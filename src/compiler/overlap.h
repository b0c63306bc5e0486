#pragma once

#include "ir/graph.h"

namespace plait {

// How many nodes a collective may be under way for. It is a fraction of a layer, which bounds the memory in flight.
inline constexpr int kOverlapWindow = 24;

// Moves each reduction down toward its first user. A device offers its part as soon as it has it, so it computes
// while the others' parts arrive. Takes a partitioned program.
Graph delay_reductions(Graph program);

}  // namespace plait
