#include "compiler/analysis/in_flight.h"

#include <deque>
#include <numeric>

#include "compiler/analysis/cost.h"

namespace plait {

Shape held_for_peers(const Graph& program, const std::vector<Instruction>& order, const Cluster& cluster) {
  using enum Instruction::Kind;
  // On CPUs, the messages of all the devices of a process land in the first one's memory.
  const bool has_messages = cluster.devices > cluster.devices_per_host;
  const int64_t landing = cluster.platform->shares_memory ? cluster.devices_per_host : 1;
  struct Started {
    size_t place = 0;
    // No peer can have started it before this device got here.
    size_t earliest = 0;
    int64_t message_bytes = -1;
  };
  std::vector<Started> started(program.nodes.size());
  std::deque<std::pair<size_t, int64_t>> unread;
  Shape changes(order.size() + 1);
  size_t awaited = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    const auto [kind, n] = order[place];
    if ((kind != start && kind != done) || collective_of(program.nodes[n]) == nullptr) continue;
    const Node& node = program.nodes[n];
    if (kind == start) {
      const int64_t received = traffic_of(program, node).bytes_received;
      if (received > 0) started[n] = {place, awaited, has_messages ? received : 0};
      continue;
    }
    const auto [began, earliest, message] = started[n];
    if (message < 0) continue;
    for (; !unread.empty() && unread.front().first < began; unread.pop_front())
      changes[place + 1] -= unread.front().second;
    // What comes in, and its bucket; and the same for what goes out.
    changes[earliest] += 2 * message * landing;
    changes[place + 1] -= 2 * message * landing;
    changes[began] += 2 * message;
    const int64_t source = local_bytes(program.values[node.operands[0]]);
    changes[place + 1] += source;
    unread.emplace_back(place, source + 2 * message);
    awaited = std::max(awaited, began);
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

}  // namespace plait
