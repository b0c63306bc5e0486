#include "compiler/lower/checks.h"

#include <map>

#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

CallPtr check_call(const IndexBounds& bounds) {
  return std::make_shared<Call>(Call{ops::kCheck,
                                     {{"self", Operand{0}},
                                      {"least", bounds.least},
                                      {"greatest", bounds.greatest},
                                      {"ignored", bounds.ignored.value_or(bounds.least)},
                                      {"message", bounds.message},
                                      {"is_index_error", bounds.is_index_error}}});
}

}  // namespace

Graph insert_checks(Graph program) {
  std::vector<Node> nodes;
  // A backward op takes the indices that its forward op has checked.
  std::map<std::tuple<ValueId, int64_t, int64_t, std::optional<int64_t>>, ValueId> checked;
  for (Node& node : program.nodes) {
    const Op op(program, node);
    const auto& bounds_of = op_info(op.family()).index_bounds;
    // Where there is nothing to index, no index would be safe, and the kernel refuses the call itself.
    for (const IndexBounds& bounds :
         bounds_of && !node.call->in_bounds ? bounds_of(op) : std::vector<IndexBounds>{}) {
      if (bounds.operand < 0 || bounds.least > bounds.greatest) continue;
      ValueId& indices = node.operands[bounds.operand];
      const auto [entry, added] = checked.try_emplace({indices, bounds.least, bounds.greatest, bounds.ignored});
      if (added) {
        Value value = program.values[indices];
        value.constraint = nullptr;
        entry->second = program.add_value(std::move(value));
        nodes.emplace_back(node_for(node, check_call(bounds), {indices}, {entry->second})).may_fail = true;
      }
      indices = entry->second;
    }
    nodes.push_back(std::move(node));
  }
  program.nodes = std::move(nodes);
  return program;
}

}  // namespace plait
