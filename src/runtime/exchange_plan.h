// A collective node, worked out for every device.
#pragma once

#include <optional>
#include <string>

#include "ir/graph.h"
#include "sharding/exchange.h"

namespace plait {

struct ExchangePlan {
  struct Role {
    std::vector<Piece> pieces;
    // The other devices that this one reads, and the number of those that read it.
    Shape peers;
    int readers = 0;
    int64_t bytes_received = 0;
  };

  // As `metrics` spells it; "none" if it is not counted.
  std::string kind;
  Reduction reduction = Reduction::sum;
  // By device. A device with no pieces gets zeros.
  std::vector<Role> roles;
};

// Nothing for a node that is no collective.
std::optional<ExchangePlan> plan_exchange(const Graph& program, const Node& node, int64_t device_count);

}  // namespace plait
