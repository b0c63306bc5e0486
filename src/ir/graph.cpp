#include "ir/graph.h"

#include <algorithm>
#include <array>

#include "ir/ops.h"

namespace plait {

void append_key(Key& key, const Constraint& constraint) {
  append_key(key, constraint.sharding);
  append_key(key, constraint.data_axes);
  key.push_back(constraint.open ? 1 : 0);
}

Node node_for(const Node& original, CallPtr call, std::vector<ValueId> operands, std::vector<ValueId> results) {
  return {std::move(call), std::move(operands), std::move(results), 0,
          original.origin, original.location,   original.scope};
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::add_input(Value value) { return inputs.emplace_back(add_value(std::move(value))); }

bool is_view(const Node& node) {
  if (node.is(ops::kReshard)) return collective_of(node)->kind == Collective::Kind::none;
  return std::ranges::any_of(std::array{ops::kReshape, ops::kPermute, ops::kExpand, ops::kSlice, ops::kStrided,
                                        ops::kToPerDevice, ops::kFromPerDevice, ops::kSumProcesses},
                             [&](const char* op) { return node.is(op); });
}

std::vector<bool> output_flags(const Graph& graph) {
  std::vector<bool> flags(graph.values.size());
  for (const ValueId output : graph.outputs) flags[output] = true;
  return flags;
}

std::vector<bool> weight_flags(const Graph& graph) {
  std::vector<bool> flags(graph.values.size());
  for (const ValueId input : graph.inputs) flags[input] = graph.values[input].parameter;
  for (const Node& node : graph.nodes) {
    const bool of_weights = !node.operands.empty() && std::ranges::all_of(node.operands, [&](ValueId id) {
      return static_cast<bool>(flags[id]);
    });
    for (const ValueId result : node.results) flags[result] = of_weights || graph.values[result].parameter;
  }
  return flags;
}

std::vector<bool> depends_on_parameters(const Graph& graph) {
  std::vector<bool> flags = weight_flags(graph);
  for (const Node& node : graph.nodes) {
    if (std::ranges::none_of(node.operands, [&](ValueId id) -> bool { return flags[id]; })) continue;
    for (const ValueId result : node.results) flags[result] = true;
  }
  return flags;
}

const Stage& stage_of(const Graph& program, const Node& node) {
  return program.values[node.results.empty() ? node.operands.at(0) : node.results[0]].sharding.stage;
}

void reorder(Graph& graph, const Shape& order) {
  std::vector<Node> nodes;
  for (const int64_t n : order) nodes.push_back(std::move(graph.nodes[n]));
  graph.nodes = std::move(nodes);
}

std::vector<std::vector<int>> users_of(const Graph& graph) {
  std::vector<std::vector<int>> users(graph.values.size());
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const ValueId operand : graph.nodes[n].operands) users[operand].push_back(n);
  }
  return users;
}

}  // namespace plait
