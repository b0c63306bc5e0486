// A collective node, worked out for every device.
#pragma once

#include <optional>

#include "ir/graph.h"
#include "runtime/topology.h"
#include "sharding/exchange.h"

namespace plait {

struct ExchangePlan {
  struct Role {
    std::vector<Piece> pieces;
    // The other devices of its process that this one reads, and the number of those that read it.
    Shape neighbours;
    int readers = 0;
    // The pieces of its shard that devices of other processes need.
    std::vector<std::pair<int64_t, Piece>> sends;
    int64_t bytes_received = 0;
  };

  // The node's own, but with the kind `none` if nothing moves.
  Collective collective;
  // What travels, and what is made of it.
  DType wire;
  DType target;
  bool crosses_processes = false;
  // By device; only the local ones are complete. A device with no pieces gets zeros.
  std::vector<Role> roles;
};

// Nothing for a node that is no collective.
std::optional<ExchangePlan> plan_exchange(const Graph& program, const Node& node, const Topology& topology);

}  // namespace plait
