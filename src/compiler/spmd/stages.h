#pragma once

#include "ir/graph.h"

namespace plait {

// Whether any constraint names a stage.
bool has_stages(const Graph& graph);

// What the partitioner leaves in place of a constraint, for `place_on_stages`. If it is not `exact`, it moves only
// a value that is on some stage already, and only to a stage.
Call stage_constraint(const Stage& stage, bool exact);

// Decides which stage runs each node of a partitioned program, and sends it the operands that are on others.
//
// A node runs where its largest activation is, or if it has none, where its weight is. Nodes without activations,
// such as masks and the views and gathers of weights, then move to the stage of their users, if those all have the
// same. So a tied weight is sent as a shard, once a step. A result without dimensions, such as a loss, goes to
// every stage. `recorded` is the graph that was partitioned.
//
// Afterwards no plait::to_stage is left, and only a reshard reads a value that is on another stage than its own.
Graph place_on_stages(const Graph& program, const Graph& recorded);

}  // namespace plait
