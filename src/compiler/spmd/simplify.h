#pragma once

#include "ir/graph.h"

namespace plait {

// Merges equal views of one value, and drops nodes whose results nobody reads. Ops that compute are never
// merged: activation checkpointing repeats them on purpose.
Graph simplify(Graph graph);
void drop_dead_nodes(Graph& graph);

}  // namespace plait
