#include <algorithm>

#include "base/message.h"
#include "ir/graph.h"
#include "ir/ops.h"

namespace plait {
namespace {

void verify_sharding(const Sharding& sharding, const TensorType& type) {
  PLAIT_ASSERT(fits(sharding, type.shape) && independent(sharding.axes()), to_string(sharding), " on ",
               to_string(type));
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

void verify_reshard(const Collective& collective, const Value& from, const Value& to, const auto& context) {
  using Kind = Collective::Kind;
  const Shape& shape = from.type.shape;
  const bool rounds = !from.sharding.partial.empty() && to.sharding.partial.empty() &&
                      from.type.dtype == accumulation_type(to.type.dtype);
  PLAIT_ASSERT(shape == to.type.shape && (from.type.dtype == to.type.dtype || rounds), context());
  PLAIT_ASSERT(
      collective == reshard_collective(collective.kind, shape, from.sharding, to.sharding, collective.half),
      context());
  const bool ends_all_reduce = collective.half == Collective::Half::gather;
  const bool reduces =
      (collective.kind == Kind::all_reduce && !ends_all_reduce) || collective.kind == Kind::reduce_scatter;
  const bool gathers = collective.kind == Kind::all_gather || ends_all_reduce;
  PLAIT_ASSERT(reduces == (from.sharding.partial != to.sharding.partial), context());
  PLAIT_ASSERT(!gathers || refines(from.sharding, to.sharding, shape), context());
}

void verify_exchange(const Collective& collective, const Value& from, const Value& to, const auto& context) {
  const int64_t members = collective.groups.empty() ? 1 : std::ssize(collective.groups[0]);
  const GroupExchange exchange{collective.split_dim, collective.concat_dim};
  PLAIT_ASSERT(members > 0 && std::max(exchange.split_dim, exchange.concat_dim) < from.type.rank(), context());
  PLAIT_ASSERT(exchange.result_shape(from.type.shape, members) == to.type.shape, context());
  PLAIT_ASSERT(from.sharding.dims == to.sharding.dims, context());
}

void verify_partitioned_node(const Graph& program, const Node& node) {
  const auto context = [&] { return to_string(program, node); };
  const Collective* collective = collective_of(node);
  PLAIT_ASSERT(!node.is(ops::kConstrain), context());
  PLAIT_ASSERT((collective != nullptr) == (node.is(ops::kReshard) || node.is(ops::kExchange)), context());
  if (collective == nullptr) return;
  PLAIT_ASSERT(node.operands.size() == 1 && node.results.size() == 1, context());
  const Value& from = program.values[node.operands[0]];
  const Value& to = program.values[node.results[0]];
  node.is(ops::kReshard) ? verify_reshard(*collective, from, to, context)
                         : verify_exchange(*collective, from, to, context);
}

}  // namespace

void verify(const Graph& graph) {
  const bool is_partitioned =
      std::ranges::any_of(graph.values, [](const Value& value) { return value.sharding != Sharding{}; });
  std::vector<bool> defined(graph.values.size());
  const auto define = [&](ValueId id) {
    PLAIT_ASSERT(id >= 0 && id < std::ssize(defined) && !defined[id], "%", id, " is made twice");
    defined[id] = true;
    const Value& value = graph.values[id];
    if (value.constraint) verify_sharding(value.constraint->sharding, value.type);
    if (is_partitioned) verify_sharding(value.sharding, value.type);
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
    if (is_partitioned) verify_partitioned_node(graph, node);
  }
  for (const ValueId output : graph.outputs) {
    use(output);
    PLAIT_ASSERT(graph.values[output].sharding.partial.empty(), "output %", output);
  }
}

}  // namespace plait
