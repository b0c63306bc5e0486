#include "compiler/spmd/decompose.h"

#include <algorithm>

#include "compiler/ops/builder.h"
#include "compiler/ops/op_info.h"

namespace plait {

std::optional<Graph> decompose(const Graph& graph, const ShardingAssignment& assignment) {
  const auto needs_it = [](const OpSharding& chosen) { return chosen.splits(Split::by_decomposing); };
  if (std::ranges::none_of(assignment.ops, needs_it)) return std::nullopt;
  Graph out = graph.without_nodes();
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    if (!needs_it(assignment.ops[n])) {
      out.nodes.push_back(node);
      continue;
    }
    const Op op(graph, node);
    Builder(out, node).replace(op, op_info(op.family()).decomposition);
  }
  return out;
}

}  // namespace plait
