#include "compiler/spmd/widen.h"

#include <algorithm>

#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

ValueId converted(Graph& program, const Node& user, ValueId id, DType dtype) {
  if (program.type(id).dtype == dtype) return id;
  const ValueId result =
      program.add_value({.type = {program.type(id).shape, dtype}, .sharding = program.values[id].sharding});
  program.nodes.push_back(node_for(user, std::make_shared<Call>(ops::unary(ops::kConvert)), {id}, {result}));
  return result;
}

// The node without its results of that dtype, or with only those.
Node masked(Graph& program, Node node, DType dtype, bool keeps) {
  Shape mask;
  for (ValueId& result : node.results) {
    if ((program.type(result).dtype == dtype) != keeps) result = program.add_value({});
    mask.push_back(program.type(result).dtype != DType::absent ? 1 : 0);
  }
  auto call = std::make_shared<Call>(*node.call);
  call->set("output_mask", mask);
  node.call = std::move(call);
  return node;
}

}  // namespace

CallPtr with_dtype(const CallPtr& call, DType dtype) {
  if (call->find("dtype") == nullptr) return call;
  auto changed = std::make_shared<Call>(*call);
  changed->set("dtype", dtype);
  return changed;
}

void append_widened(Graph& program, Node node, DType narrow) {
  const OpInfo& info = op_info(op_family(node.call->op));
  const auto is_narrow = [&](ValueId id) { return program.type(id).dtype == narrow; };
  // Where arithmetic is the cost, a gradient that is not partial stays with the 16-bit kernel.
  if (info.flops && node.call->find("output_mask") != nullptr && std::ranges::any_of(node.results, is_narrow)) {
    program.nodes.push_back(masked(program, node, narrow, true));
    node = masked(program, node, narrow, false);
  }
  if (node.call->find("dtype") != nullptr) {
    // A reduction rounds its operand to its dtype, and needs no copy to add it up in a wider one.
    node.operands[0] = converted(program, node, node.operands[0], narrow);
    node.call = with_dtype(node.call, accumulation_type(narrow));
  } else if (!info.widens_itself) {
    for (ValueId& id : node.operands) id = converted(program, node, id, accumulation_type(program.type(id).dtype));
  }
  program.nodes.push_back(std::move(node));
}

}  // namespace plait
