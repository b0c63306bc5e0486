// What a node that moves data between devices does. It is decided once, when the node is made.
#pragma once

#include <string>

#include "sharding/groups.h"
#include "sharding/sharding.h"

namespace plait {

struct Call;
struct Node;

struct Collective {
  enum class Kind : uint8_t {
    none,  // no collective of the program, and so not counted
    all_reduce,
    all_gather,
    reduce_scatter,
    all_to_all,
    collective_permute,
  };
  // A large all-reduce is two nodes: each device reduces one part, and then gathers the others. They count as one.
  enum class Half : uint8_t { both, scatter, gather };

  Kind kind = Kind::none;
  // The devices of a group differ only on these axes.
  Axes axes{};
  // As in GroupExchange. A reshard has them only if it is exactly that exchange of equal parts, among the devices
  // in the order of `axes`. Any other reshard is the boxes that follow from its two shardings.
  int64_t split_dim = -1;
  int64_t concat_dim = -1;
  Reduction reduction = Reduction::sum;
  Half half = Half::both;
  // Per-device code names its devices directly: its groups, or for a permutation each device's source, with -1 for
  // zeros. A permutation without sources takes each shard one step round the ring of `axes`.
  Groups groups{};
  Shape sources{};

  bool operator==(const Collective&) const = default;
};

// The collective of that kind which takes a tensor from one sharding to another.
Collective reshard_collective(Collective::Kind kind, const Shape& shape, const Sharding& from, const Sharding& to,
                              Collective::Half half = Collective::Half::both);
Collective group_collective(const Groups& groups, GroupExchange exchange, Reduction reduction);

// `op` is plait::reshard or plait::exchange.
Call collective_call(const char* op, Collective collective);
// Null for a node that is no collective.
const Collective* collective_of(const Node& node);

// As `metrics` spells it.
const char* to_string(Collective::Kind kind);
const char* to_string(Collective::Half half);
void append_key(Key& key, const Collective& collective);

}  // namespace plait
