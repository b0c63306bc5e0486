#include "base/message.h"
#include "ir/graph.h"

namespace plait {
namespace {

void verify_sharding(const Sharding& sharding, const TensorType& type) {
  const auto context = [&] { return concat(to_string(sharding), " on ", to_string(type)); };
  PLAIT_ASSERT(sharding.dims.size() == type.shape.size(), context());
  PLAIT_ASSERT(independent(sharding.axes()), context());
  for (size_t d = 0; d < type.shape.size(); ++d) {
    int64_t size = 1;
    for (const SubDim& sub_dim : sharding.dims[d]) size *= sub_dim.size;
    PLAIT_ASSERT(sharding.dims[d].empty() || size == type.shape[d], context());
  }
}

void verify_call(const Node& node) {
  const auto check = [&](Operand operand) {
    PLAIT_ASSERT(operand.index < std::ssize(node.operands), node.call->op);
  };
  for (const Argument& argument : node.call->arguments) {
    PLAIT_ASSERT(argument.written_result < std::ssize(node.results), node.call->op);
    if (const auto* one = std::get_if<Operand>(&argument.value)) check(*one);
    if (const auto* list = std::get_if<Operands>(&argument.value)) {
      for (const Operand operand : *list) check(operand);
    }
  }
}

}  // namespace

void verify(const Graph& graph) {
  std::vector<bool> defined(graph.values.size());
  const auto define = [&](ValueId id) {
    PLAIT_ASSERT(id >= 0 && id < std::ssize(defined) && !defined[id], "%", id, " is made twice");
    defined[id] = true;
    const Value& value = graph.values[id];
    if (value.constraint) verify_sharding(value.constraint->sharding, value.type);
    if (!value.sharding.dims.empty()) verify_sharding(value.sharding, value.type);
  };
  const auto use = [&](ValueId id) {
    PLAIT_ASSERT(id >= 0 && id < std::ssize(defined) && defined[id], "%", id, " is read before it is made");
    PLAIT_ASSERT(graph.type(id).dtype != DType::absent, "%", id);
  };
  for (const ValueId input : graph.inputs) define(input);
  for (const Node& node : graph.nodes) {
    verify_call(node);
    for (const ValueId operand : node.operands) use(operand);
    for (const ValueId result : node.results) define(result);
  }
  for (const ValueId output : graph.outputs) {
    use(output);
    PLAIT_ASSERT(graph.values[output].sharding.partial.empty(), "output %", output);
  }
}

}  // namespace plait
