// The collectives that take a tensor from one sharding to another.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace plait {

struct ReshardStep {
  Collective collective;
  Sharding to;
};

// Data shrinks first and grows last: a reduction scatters as far as `to` allows, and the move that follows
// goes straight from shards to shards. `to` has nothing partial.
std::vector<ReshardStep> plan_reshard(const Shape& shape, const Sharding& from, const Sharding& to);

CallPtr reshard_call(Collective collective);
// The call for a reshard of that kind between two values of a program.
CallPtr reshard_call(Collective::Kind kind, const Value& from, const Value& to);

}  // namespace plait
