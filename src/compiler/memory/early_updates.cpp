#include "compiler/memory/early_updates.h"

#include <algorithm>
#include <set>

#include "compiler/analysis/cost.h"
#include "compiler/lower/fusion/batch.h"
#include "compiler/ops/op_info.h"

namespace plait {
namespace {

// Below this many bytes of weights, a step keeps its shared launches and can be undone for longer.
constexpr int64_t kLeastBytes = 4 << 20;

// The first node before which no other can fail. Beside those that check their data, any of ATen's kernels may
// refuse a dtype that it has not yet been given.
int first_safe_node(const Graph& program) {
  std::set<std::pair<std::string, DType>> proven;
  int first = 0;
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    const Node& node = program.nodes[n];
    const auto is_usual = [&](ValueId id) {
      const DType dtype = program.type(id).dtype;
      return dtype == DType::float32 || dtype == DType::int64 || dtype == DType::boolean;
    };
    const OpInfo& info = op_info(op_family(node.call->op));
    const bool is_new = node.scope.phase != Phase::update && node.call->op.starts_with("aten::") && !info.flops &&
                        !info.fusion.write && !std::ranges::all_of(node.operands, is_usual) &&
                        proven.emplace(node.call->op, program.type(node.operands[0]).dtype).second;
    if (node.may_fail || is_new || is_common_collective(program, node)) first = n + 1;
  }
  return first;
}

// By node: the one of the present order before which it goes.
std::vector<int> places_of(const Graph& program) {
  const int first = first_safe_node(program);
  const auto count = static_cast<int>(program.nodes.size());
  std::vector<int> place(count);
  Shape root = iota(program.values.size());
  // By value: where it is made; where its buffer is last read; and whether it comes from a gradient.
  std::vector<int> made(root.size());
  std::vector<int> read(root.size());
  std::vector<bool> of_gradient(root.size());
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    const bool moves = node.scope.phase == Phase::update && n > first;
    place[n] = moves ? first : n;
    bool reads_gradient = node.scope.phase == Phase::backward;
    for (const ValueId id : node.operands) {
      // It may overwrite the operand, so it waits for the other readers.
      if (moves) place[n] = std::max({place[n], made[id], program.type(id).rank() > 0 ? read[root[id]] : 0});
      reads_gradient |= of_gradient[id];
    }
    const int next = moves ? place[n] : n + 1;
    for (const ValueId id : node.operands) read[root[id]] = std::max(read[root[id]], next);
    for (const ValueId id : node.results) {
      made[id] = next;
      of_gradient[id] = reads_gradient;
      if (is_view(node)) root[id] = root[node.operands[0]];
    }
  }
  // What needs no gradient, such as new state, comes no sooner than its readers.
  std::vector<int> needed(root.size(), count);
  for (int n = count; n-- > 0;) {
    const Node& node = program.nodes[n];
    if (place[n] < n && !node.results.empty() && !of_gradient[node.results[0]]) {
      place[n] = n;
      for (const ValueId id : node.results) place[n] = std::min(place[n], needed[id]);
    }
    for (const ValueId id : node.operands) needed[id] = std::min(needed[id], place[n]);
  }
  return place;
}

}  // namespace

std::optional<Graph> update_early(const Graph& program, int64_t launch_bytes) {
  int64_t weights = 0;
  for (const ValueId id : program.inputs)
    weights += program.values[id].parameter ? local_bytes(program.values[id]) : 0;
  if (weights < kLeastBytes || std::ranges::none_of(program.nodes, &Node::updates_parameter)) return std::nullopt;

  Graph apart =
      split_launches(program, [&](int n) { return program.nodes[n].scope.phase == Phase::update; }, launch_bytes);
  const std::vector<int> place = places_of(apart);
  int last_backward = 0;
  for (int n = 0; n < std::ssize(place); ++n) {
    if (apart.nodes[n].scope.phase == Phase::backward) last_backward = n;
  }
  Shape order = iota(place.size());
  if (std::ranges::none_of(order,
                           [&](int64_t n) { return apart.nodes[n].updates_parameter && place[n] < last_backward; }))
    return std::nullopt;
  // Those that have moved go before the node that was there.
  std::ranges::stable_sort(order, {}, [&](int64_t n) { return std::pair{place[n], place[n] == n}; });
  reorder(apart, order);
  return apart;
}

}  // namespace plait
