#include "compiler/spmd/simplify.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "ir/ops.h"

namespace plait {
namespace {

void merge_views(Graph& graph) {
  std::vector<ValueId> replacement(graph.values.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  std::map<std::tuple<const Call*, ValueId, bool>, ValueId> seen;
  for (Node& node : graph.nodes) {
    for (ValueId& operand : node.operands) operand = replacement[operand];
    if (!node.is(ops::kReshape) && !node.is(ops::kPermute)) continue;
    const ValueId result = node.results[0];
    const ValueId twin =
        seen.try_emplace({node.call.get(), node.operands[0], node.scope.per_process}, result).first->second;
    if (graph.type(twin) == graph.type(result)) replacement[result] = twin;
  }
  for (ValueId& output : graph.outputs) output = replacement[output];
}

void drop_dead_nodes(Graph& graph, bool keeps_common) {
  std::vector<bool> read = output_flags(graph);
  // An op with no result is there for its effect, such as an assertion.
  const auto dead = [&](const Node& node) {
    return !node.results.empty() && !(keeps_common && is_common_collective(graph, node)) &&
           std::ranges::none_of(node.results, [&](ValueId id) { return static_cast<bool>(read[id]); });
  };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (dead(node)) continue;
    for (const ValueId operand : node.operands) read[operand] = true;
  }
  std::erase_if(graph.nodes, dead);
}

}  // namespace

void drop_dead_nodes(Graph& graph) { drop_dead_nodes(graph, /*keeps_common=*/false); }
void drop_unread_nodes(Graph& program) { drop_dead_nodes(program, /*keeps_common=*/true); }

Graph simplify(Graph graph) {
  merge_views(graph);
  drop_dead_nodes(graph);
  return graph;
}

}  // namespace plait
