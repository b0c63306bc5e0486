#include "compiler/analysis/in_flight.h"

#include <deque>
#include <numeric>

#include "compiler/analysis/cost.h"

namespace plait {
namespace {

struct Started {
  size_t place = 0;
  // No peer can have started it before this device got here.
  size_t earliest = 0;
  Traffic traffic{};
};

struct Unread {
  size_t place;
  int64_t bytes;
  Axes axes;
};

}  // namespace

Shape held_for_peers(const Graph& program, const std::vector<Instruction>& order, const Footprint& footprint,
                     const Cluster& cluster) {
  using enum Instruction::Kind;
  const bool has_messages = cluster.devices > cluster.devices_per_host;
  const bool is_queued = cluster.platform->is_asynchronous;
  // A weight is in memory anyway.
  std::vector<bool> stays(program.values.size());
  for (const ValueId id : program.inputs) stays[id] = program.values[id].parameter;
  std::vector<Started> started(program.nodes.size());
  std::deque<Unread> unread;
  Shape changes(order.size() + 1);
  const auto hold = [&](size_t from, size_t to, int64_t bytes) {
    changes[from] += bytes;
    changes[to + 1] -= bytes;
  };
  size_t awaited = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    const auto [kind, n] = order[place];
    if ((kind != start && kind != done) || collective_of(program.nodes[n]) == nullptr) continue;
    const Node& node = program.nodes[n];
    if (kind == start) {
      started[n] = {place, awaited, traffic_of(program, node)};
      continue;
    }
    const Started& own = started[n];
    if (own.traffic.bytes_received == 0) continue;
    // Only the peers that took part are known to have got this far.
    const size_t lent_on = is_queued && cluster.devices_per_host > 1 ? kMostLentTensors + 1 : 0;
    for (size_t i = unread.size() - std::min(unread.size(), lent_on); i-- > 0;) {
      if (unread[i].place > own.place || (!is_queued && !without(unread[i].axes, own.traffic.axes).empty()))
        continue;
      changes[place + 1] -= unread[i].bytes;
      unread.erase(unread.begin() + static_cast<int64_t>(i));
    }
    // Each message is held twice, alone and in its bucket. On CPUs, all of a process's land in one device's memory.
    const int64_t messages = has_messages ? 2 * own.traffic.bytes_received : 0;
    is_queued ? hold(own.place, place, messages) : hold(own.earliest, place, messages * cluster.devices_per_host);
    const int64_t sent = is_queued ? 0 : messages;
    const auto source = static_cast<ValueId>(footprint.owner[node.operands[0]]);
    const int64_t lent = stays[source] ? 0 : footprint.bytes[source];
    changes[own.place] += sent;
    changes[place + 1] += lent;
    unread.push_back({place, lent + sent, own.traffic.axes});
    awaited = std::max(awaited, own.place);
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

}  // namespace plait
