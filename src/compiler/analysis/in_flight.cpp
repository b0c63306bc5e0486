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
  int64_t received = 0;
};

struct Unread {
  size_t place;
  int64_t bytes;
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
      started[n] = {place, awaited, traffic_of(program, node).bytes_received};
      continue;
    }
    const auto [began, earliest, received] = started[n];
    if (received == 0) continue;
    const auto is_read = [&, began = began](const Unread& source) {
      return source.place < began &&
             (!is_queued || unread.size() > kMostLentTensors + 1 || cluster.devices_per_host == 1);
    };
    for (; !unread.empty() && is_read(unread.front()); unread.pop_front())
      changes[place + 1] -= unread.front().bytes;
    // Each message is held twice, alone and in its bucket. On CPUs, all of a process's land in one device's memory.
    const int64_t messages = has_messages ? 2 * received : 0;
    is_queued ? hold(began, place, messages) : hold(earliest, place, messages * cluster.devices_per_host);
    const int64_t sent = is_queued ? 0 : messages;
    const auto source = static_cast<ValueId>(footprint.owner[node.operands[0]]);
    const int64_t lent = stays[source] ? 0 : footprint.bytes[source];
    changes[began] += sent;
    changes[place + 1] += lent;
    unread.push_back({place, lent + sent});
    awaited = std::max(awaited, began);
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

}  // namespace plait
