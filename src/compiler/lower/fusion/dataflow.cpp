#include "compiler/lower/fusion/dataflow.h"

#include <algorithm>

#include "base/message.h"
#include "compiler/analysis/cost.h"

namespace plait {

std::vector<int> kernels_before(const Graph& program) {
  std::vector<int> counts{0};
  for (const Node& node : program.nodes) {
    const OpInfo& info = op_info(op_family(node.call->op));
    const bool is_kernel =
        info.flops || (!info.fusion.write && node.call->op.starts_with("aten::") && !node.call->pointwise);
    counts.push_back(counts.back() + (is_kernel ? 1 : 0));
  }
  return counts;
}

Dataflow::Dataflow(const Graph& of)
    : program(of),
      users(of.values.size()),
      producers(of.values.size(), -1),
      is_output(output_flags(of)),
      kernels(kernels_before(of)) {
  for (int n = 0; n < std::ssize(of.nodes); ++n) {
    fusibles.push_back(fusible(Op(of, node(n))));
    is_a_view.push_back(is_view(node(n)));
    for (const ValueId id : node(n).results) producers[id] = n;
    for (int i = 0; i < std::ssize(node(n).operands); ++i) {
      if (reads(n, i)) users[node(n).operands[i]].push_back(n);
    }
  }
}

int64_t Dataflow::bytes(ValueId id) const { return local_bytes(program.values[id]); }

bool Dataflow::computes(int n) const {
  return n >= 0 && n < std::ssize(fusibles) && fusibles[n] && !has_role(n, Fusible::Role::view) &&
         !has_role(n, Fusible::Role::constant);
}

const Fusible& Dataflow::about(int n) const {
  const std::optional<Fusible>& found = fusibles[n];
  PLAIT_ASSERT(found.has_value(), node(n).call->op);
  return *found;
}

bool Dataflow::reads(int n, int operand) const { return !fusibles[n] || about(n).unread != operand; }

ValueId Dataflow::root_of(ValueId id, bool in_a_body) const {
  for (int n = producers[id]; n >= 0 && (in_a_body ? has_role(n, Fusible::Role::view) : is_a_view[n]);
       n = producers[id])
    id = node(n).operands[0];
  return id;
}

std::vector<int> Dataflow::readers_of(ValueId id) const {
  std::vector<int> readers;
  for (std::vector<ValueId> views{id}; !views.empty();) {
    const ValueId view = views.back();
    views.pop_back();
    if (is_output[view]) readers.push_back(static_cast<int>(program.nodes.size()));
    for (const int user : users[view])
      is_a_view[user] ? views.push_back(node(user).results[0]) : readers.push_back(user);
  }
  std::ranges::sort(readers);
  return readers;
}

}  // namespace plait
