// Turns a graph over whole tensors into one program for all devices: every value gets a sharding, and
// explicit reshards stand wherever a user needs another one.
#pragma once

#include "compiler/spmd/propagate.h"

namespace plait {

// Afterwards every value has a sharding, each operand has the one that its node needs, no output is partial, and no
// constraint node is left. If the graph has stages, each constraint leaves a plait::to_stage for `place_on_stages`.
// A partial sum or product of a 16-bit op is float32, and the reshard that reduces it rounds it.
// Inputs and outputs keep their order. Each output's constraint is what a later graph should be told about it.
Graph partition(const Graph& graph, const ShardingAssignment& assignment);

}  // namespace plait
