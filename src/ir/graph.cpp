#include "ir/graph.h"

#include <algorithm>
#include <array>
#include <functional>

#include "ir/ops.h"

namespace plait {

void append_key(Key& key, const Constraint& constraint) {
  append_key(key, constraint.sharding);
  append_key(key, constraint.data_axes);
  key.push_back(constraint.open ? 1 : 0);
}

Node node_for(const Node& original, CallPtr call, std::vector<ValueId> operands, std::vector<ValueId> results) {
  return {.call = std::move(call),
          .operands = std::move(operands),
          .results = std::move(results),
          .origin = original.origin,
          .location = original.location,
          .scope = original.scope,
          .tile = original.tile};
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::add_input(Value value) { return inputs.emplace_back(add_value(std::move(value))); }

bool is_view(const Node& node) {
  if (node.is(ops::kReshard)) return collective_of(node)->kind == Collective::Kind::none;
  return std::ranges::any_of(std::array{ops::kReshape, ops::kPermute, ops::kExpand, ops::kSlice, ops::kStrided,
                                        ops::kToPerDevice, ops::kFromPerDevice, ops::kSumProcesses, ops::kTakeTile},
                             [&](const char* op) { return node.is(op); });
}

bool is_transfer(const Node& node) { return node.is(ops::kOffload) || node.is(ops::kReload); }

bool is_common_collective(const Graph& program, const Node& node) {
  return !program.process_axes.empty() && collective_of(node) != nullptr && !node.scope.per_process;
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

Value tile_alone(Value value, int64_t tile) {
  for (size_t d = 0; d < value.sharding.dims.size(); ++d) {
    Tiling& tiling = value.sharding.dims[d];
    if (std::ranges::none_of(axes_of(tiling), &Axis::is_time)) continue;
    value.type.shape[d] = 1;
    for (SubDim& sub_dim : tiling) {
      Axes time;
      std::ranges::copy_if(sub_dim.axes, std::back_inserter(time), &Axis::is_time);
      std::erase_if(sub_dim.axes, std::mem_fn(&Axis::is_time));
      sub_dim.size = tile_range(sub_dim.size, tile_count(time), tile_index(time, tile)).size();
      value.type.shape[d] *= sub_dim.size;
    }
    tiling = canonical(tiling);
  }
  return value;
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
