#include "ir/graph.h"

namespace plait {

void append_key(Key& key, const Placement& placement) {
  append_key(key, placement.sharding);
  append_key(key, placement.data_axes);
  key.push_back(placement.open ? 1 : 0);
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::add_input(Value value) { return inputs.emplace_back(add_value(std::move(value))); }

std::vector<bool> output_flags(const Graph& graph) {
  std::vector<bool> flags(graph.values.size());
  for (const ValueId output : graph.outputs) flags[output] = true;
  return flags;
}

std::vector<std::vector<int>> users_of(const Graph& graph) {
  std::vector<std::vector<int>> users(graph.values.size());
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const ValueId operand : graph.nodes[n].operands) users[operand].push_back(n);
  }
  return users;
}

}  // namespace plait
