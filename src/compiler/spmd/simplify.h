#pragma once

#include "ir/graph.h"

namespace plait {

// Merges equal views of one value, and drops nodes whose results nobody reads. Ops that compute are never
// merged: activation checkpointing repeats them on purpose.
Graph simplify(Graph graph);
void drop_dead_nodes(Graph& graph);
// The same after the processes' common collectives are settled. Those stay, since other processes take part.
void drop_unread_nodes(Graph& program);

}  // namespace plait
