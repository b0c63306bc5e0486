#include "ir/scope.h"

#include <algorithm>
#include <array>

#include "base/interner.h"
#include "ir/graph.h"
#include "ir/ops.h"

namespace plait {
namespace {

Interner<ModuleName>& modules() {
  static Interner<ModuleName> instance("");
  return instance;
}

bool any_of(const std::vector<ValueId>& ids, const std::vector<bool>& flags) {
  return std::ranges::any_of(ids, [&](ValueId id) -> bool { return flags[id]; });
}

// By node: whether it is a backward op, or a backward op depends on it.
std::vector<bool> leads_to_backward(const Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  std::vector<bool> leads(graph.nodes.size());
  for (size_t n = leads.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    leads[n] = node.scope.phase == Phase::backward || any_of(node.results, needed);
    for (const ValueId id : node.operands) needed[id] = needed[id] || leads[n];
  }
  return leads;
}

// By node: whether it is a write to a parameter, or leads to one with no backward op in between.
std::vector<bool> leads_to_update(const Graph& graph) {
  // By value: the number of backward ops after the update that needs it.
  std::vector<int> needed_at(graph.values.size(), -1);
  std::vector<bool> leads(graph.nodes.size());
  int backward_ops = 0;
  for (size_t n = leads.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    if (node.scope.phase == Phase::backward) ++backward_ops;
    leads[n] = node.scope.phase == Phase::update ||
               std::ranges::any_of(node.results, [&](ValueId id) { return needed_at[id] == backward_ops; });
    if (!leads[n]) continue;
    for (const ValueId id : node.operands) needed_at[id] = backward_ops;
  }
  return leads;
}

}  // namespace

ModuleName intern_module(std::string name) { return modules().intern(std::move(name)); }

std::string to_string(ModuleName module) { return modules().text_of(module); }

const char* to_string(Phase phase) {
  static constexpr std::array names{"forward", "backward", "update"};
  return names.at(static_cast<size_t>(phase));
}

void complete_scopes(Graph& graph) {
  const std::vector<bool> to_backward = leads_to_backward(graph);
  const std::vector<bool> to_update = leads_to_update(graph);
  std::vector<bool> weight = weight_flags(graph);
  std::vector<bool> of_gradients(graph.values.size());
  std::vector<bool> updated(graph.values.size());
  int microbatch = 0;
  bool after_backward = false;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    Node& node = graph.nodes[n];
    Phase& phase = node.scope.phase;
    const bool writes_parameter = phase == Phase::update;
    // A sync constrains what was updated, to keep its sharding.
    const bool follows_update =
        any_of(node.operands, of_gradients) || (node.is(ops::kConstrain) && updated[node.operands[0]]);
    if (phase == Phase::forward && (to_update[n] || (follows_update && !to_backward[n]))) phase = Phase::update;
    if (phase == Phase::forward && after_backward && (to_backward[n] || any_of(node.operands, weight))) {
      ++microbatch;
      after_backward = false;
    }
    after_backward |= phase == Phase::backward;
    node.scope.microbatch = microbatch;
    for (const ValueId id : node.results) {
      updated[id] = phase == Phase::update;
      weight[id] = weight[id] || writes_parameter;
      of_gradients[id] = phase == Phase::backward || (updated[id] && follows_update && !weight[id]);
    }
  }
}

}  // namespace plait
