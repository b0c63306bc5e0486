// The collectives that take a tensor from one sharding to another.
#pragma once

#include <vector>

#include "ir/call.h"
#include "sharding/sharding.h"

namespace plait {

enum class Collective : uint8_t {
  none,  // each device already has its elements
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  collective_permute,
  rest_of_all_reduce,  // the gather that ends an all-reduce among many; only its bytes are counted
};

const char* to_string(Collective kind);
CallPtr reshard_call(Collective kind);

struct ReshardStep {
  Collective kind;
  Sharding to;
};

// Data shrinks first and grows last: a reduction scatters as far as `to` allows, and the move that follows
// goes straight from shards to shards. `to` has nothing partial.
std::vector<ReshardStep> plan_reshard(const Shape& shape, const Sharding& from, const Sharding& to);

}  // namespace plait
