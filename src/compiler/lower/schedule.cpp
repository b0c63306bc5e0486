#include "compiler/lower/schedule.h"

#include <algorithm>
#include <ranges>

#include "base/message.h"
#include "compiler/analysis/cost.h"
#include "ir/ops.h"

namespace plait {
namespace {

using enum Instruction::Kind;

// Estimates are rough, and a transfer shares its link with the ones before it.
constexpr double kWindowsPerTransfer = 3;

// The time before each node if they all ran in turn, and each collective's window.
struct Times {
  std::vector<double> before{0};
  std::vector<double> window;

  Times(const Graph& program, const Target& target) {
    for (const Node& node : program.nodes) {
      Traffic traffic = collective_of(node) != nullptr ? traffic_of(program, node) : Traffic{};
      const double seconds = traffic.bytes_received > 0 ? seconds_for(traffic, target.cluster)
                                                        : seconds_of(program, node, target.cluster);
      before.push_back(before.back() + seconds);
      // A small transfer gets as long as a bucket would take, so that several can travel together.
      if (traffic.bytes_received > 0)
        traffic.bytes_received = std::max(traffic.bytes_received, target.bucket_bytes);
      const double duration = is_transfer(node) ? seconds : seconds_for(traffic, target.cluster);
      window.push_back(kWindowsPerTransfer * duration + target.platform().lag);
    }
  }

  // The last node that begins by then.
  int node_at(double time) const {
    return static_cast<int>(std::ranges::upper_bound(before, time) - before.begin()) - 1;
  }
};

bool changes_stage(const Graph& program, const Node& collective) {
  return stage_of(program, collective) != program.values[collective.operands[0]].sharding.stage;
}

struct Starts {
  // By node: the collectives that start just before it. It may be one of them.
  std::vector<std::vector<int>> before;
  // The node before which the last common collective starts, or -1.
  int last_common = -1;
};

Starts place_starts(const Graph& program, const Times& times, const std::vector<ValueId>& common) {
  const auto count = static_cast<int>(program.nodes.size());
  std::vector<int> ready_at(program.values.size());
  std::vector<int> read_until(program.values.size());
  std::vector<int> places(count, -1);
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    for (const ValueId result : node.results) ready_at[result] = n + 1;
    // An offload writes to the host's memory only after the last that reads it.
    if (node.is(ops::kOffload))
      places[n] = std::max(ready_at[node.operands[0]], node.operands.size() > 1 ? read_until[node.operands[1]] : 0);
    if (node.is(ops::kReload)) read_until[node.operands[0]] = n + 1;
    if (collective_of(node) == nullptr && !node.is(ops::kReload)) continue;
    // The stage that gives must not go on to other work first.
    const int wanted =
        changes_stage(program, node) ? 0 : std::min(n, times.node_at(times.before[n] - times.window[n]));
    places[n] = std::max(ready_at[node.operands[0]], wanted);
  }
  int latest = count;
  for (const ValueId result : common | std::views::reverse) {
    int& place = places[ready_at[result] - 1];
    place = latest = std::min(place, latest);
  }
  Starts starts{std::vector<std::vector<int>>(count)};
  for (const ValueId result : common) {
    const int n = ready_at[result] - 1;
    starts.last_common = std::max({starts.last_common, places[n], ready_at[program.nodes[n].operands[0]]});
    PLAIT_ASSERT(starts.last_common <= n);
    starts.before[starts.last_common].push_back(n);
    places[n] = -1;
  }
  for (int n = 0; n < count; ++n) {
    if (places[n] >= 0) starts.before[places[n]].push_back(n);
  }
  return starts;
}

// By node: the values that nothing reads after it.
std::vector<std::vector<ValueId>> last_uses(const Graph& program) {
  std::vector<std::vector<ValueId>> freed(program.nodes.size());
  std::vector<bool> read_later = output_flags(program);
  for (size_t n = freed.size(); n-- > 0;) {
    for (const auto* values : {&program.nodes[n].operands, &program.nodes[n].results}) {
      for (const ValueId id : *values) {
        if (!read_later[id]) freed[n].push_back(id);
        read_later[id] = true;
      }
    }
  }
  return freed;
}

// The nodes before which the two commits stand. The first follows the last node that can refuse its data, and the
// late one is as late as leaves the parameters unwritten.
//
// Processes wait for each other there. If their schedules differ, none may have a collective yet to start.
std::pair<int, int> commit_points(const Graph& program, int last_common_start) {
  const std::vector<Node>& nodes = program.nodes;
  const int early = std::max(
      last_common_start + 1,
      static_cast<int>(nodes.rend() - std::ranges::find_if(nodes.rbegin(), nodes.rend(), &Node::may_fail)));
  const int late =
      std::max(early, static_cast<int>(std::ranges::find_if(nodes, &Node::updates_parameter) - nodes.begin()));
  return {early, late};
}

}  // namespace

void delay_reductions(Graph& program, const Target& target) {
  if (std::ranges::none_of(program.nodes, collective_of)) return;
  const Times times(program, target);
  const std::vector<std::vector<int>> users = users_of(program);
  const auto count = static_cast<int>(program.nodes.size());
  // By value: the node before which it is made at the latest, if it moves.
  std::vector<int> limit(program.values.size(), -1);
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    if (node.is(ops::kReshard) && !program.values[node.operands[0]].sharding.partial.empty()) {
      limit[node.results[0]] = times.node_at(times.before[n + 1] + times.window[n]) + 1;
    } else if (node.is(ops::kPermute) || node.is(ops::kReshape)) {
      limit[node.results[0]] = limit[node.operands[0]];
    }
  }
  Shape place = iota(count);
  for (int n = count - 1; n >= 0; --n) {
    const std::vector<ValueId>& results = program.nodes[n].results;
    if (results.empty() || limit[results[0]] < 0) continue;
    place[n] = std::max(n, limit[results[0]]);
    for (const int user : users[results[0]]) place[n] = std::min(place[n], place[user]);
  }
  Shape order = iota(count);
  std::ranges::stable_sort(order, {}, [&](int64_t n) { return place[n]; });
  reorder(program, order);
}

std::vector<ValueId> common_collectives(const Graph& program) {
  std::vector<ValueId> results;
  for (const Node& node : program.nodes) {
    if (is_common_collective(program, node) && !is_view(node)) results.push_back(node.results[0]);
  }
  return results;
}

int last_commit_point(const Graph& program) {
  const auto last_common =
      std::ranges::find_if(program.nodes.rbegin(), program.nodes.rend(),
                           [&](const Node& node) { return is_common_collective(program, node); });
  return commit_points(program, static_cast<int>(program.nodes.rend() - last_common) - 1).second;
}

Schedule schedule(Graph program, const Target& target, const std::vector<ValueId>& common, Overlap overlap) {
  Times times(program, target);
  if (overlap == Overlap::none) std::ranges::fill(times.window, 0);
  const Starts starts = place_starts(program, times, common);
  const std::vector<std::vector<ValueId>> freed = last_uses(program);
  const auto [earliest, late] = commit_points(program, starts.last_common);
  // Processes may differ in what they have run before. Queued kernels should cover the wait for a check's verdict.
  const bool always_late =
      target.cluster.devices > target.cluster.devices_per_host || target.platform().is_asynchronous;
  const int early = always_late ? late : earliest;
  const auto count = static_cast<int>(program.nodes.size());

  std::vector<Instruction> order;
  int send_by = count;
  for (int n = 0; n <= count; ++n) {
    if (n == early) order.push_back({commit});
    if (n == late && late != early) order.push_back({late_commit});
    if (n == count) break;
    for (const int later : starts.before[n]) {
      order.push_back({start, later});
      // Delay a send so that it can share a bucket, but keep a third of the gap for overlap.
      const int deadline = std::clamp(times.node_at((times.before[n] + 2 * times.before[later]) / 3), n, later);
      if (target.bucket_bytes > 0 && !is_transfer(program.nodes[later]))
        send_by = std::min(send_by, changes_stage(program, program.nodes[later]) ? n : deadline);
    }
    if (n == send_by) {
      order.push_back({send});
      send_by = count;
    }
    const Node& node = program.nodes[n];
    order.push_back({collective_of(node) != nullptr || is_transfer(node) ? done
                     : node.is(ops::kCheck)                              ? check
                                                                         : compute,
                     n});
    for (const ValueId id : freed[n]) order.push_back({free, id});
  }
  return {std::move(program), std::move(order)};
}

}  // namespace plait
