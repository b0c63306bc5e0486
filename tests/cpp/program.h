// Writes small graphs for tests.
#pragma once

#include <map>

#include "compiler/compile.h"
#include "compiler/ops/op.h"
#include "ir/ops.h"
#include "sharding/mesh.h"

namespace plait::testing {

class Program {
 public:
  explicit Program(const AxisSizes& sizes) : mesh(Mesh::of_sizes(sizes, count(sizes))) {}

  // Its first dimension is the batch.
  ValueId data(const Shape& shape, const PartitionSpec& spec, DType dtype = DType::float32) {
    const Sharding sharding = mesh.sharding(spec, shape, "test");
    return graph.add_input({{shape, dtype}, std::make_shared<Constraint>(sharding, axes_of(sharding.dims[0]))});
  }

  ValueId weight(const Shape& shape, const PartitionSpec& spec) {
    return graph.add_input({{shape, DType::float32}, constraint(shape, spec), /*parameter=*/true});
  }

  ValueId add_node(Call call, std::vector<ValueId> operands, const Shape& shape) {
    const ValueId result = graph.add_value({{shape, DType::float32}});
    const auto origin = static_cast<int>(graph.nodes.size());
    graph.nodes.push_back({std::make_shared<Call>(std::move(call)), std::move(operands), {result}, 0, origin});
    return result;
  }

  Shape shape(ValueId id) const { return graph.type(id).shape; }

  ValueId mm(ValueId a, ValueId b) {
    return add_node({"aten::mm", {{"self", Operand{0}}, {"mat2", Operand{1}}}}, {a, b}, {shape(a)[0], shape(b)[1]});
  }

  ValueId add(ValueId a, ValueId b) {
    return add_node({"aten::add.Tensor", {{"self", Operand{0}}, {"other", Operand{1}}}, true}, {a, b}, shape(a));
  }

  ValueId map(const std::string& op, ValueId x) {
    return add_node({op, {{"self", Operand{0}}}, true}, {x}, shape(x));
  }
  ValueId reshape(ValueId x, const Shape& to) { return add_node(ops::unary(ops::kReshape), {x}, to); }
  ValueId transpose(ValueId x) { return add_node(ops::permute({1, 0}), {x}, {shape(x)[1], shape(x)[0]}); }

  ValueId constrain(ValueId x, const PartitionSpec& spec) {
    const ValueId result = add_node(ops::unary(ops::kConstrain), {x}, shape(x));
    graph.values[result].constraint = constraint(shape(x), spec);
    return result;
  }

  Schedule compiled(std::vector<ValueId> outputs) {
    graph.outputs = std::move(outputs);
    return compile(graph);
  }

  Mesh mesh;
  Graph graph;

 private:
  static int64_t count(const AxisSizes& sizes) {
    int64_t devices = 1;
    for (const auto& [name, size] : sizes) devices *= size;
    return devices;
  }

  ConstraintPtr constraint(const Shape& shape, const PartitionSpec& spec) const {
    return std::make_shared<Constraint>(mesh.sharding(spec, shape, "test"));
  }
};

using Kinds = std::map<std::string, int>;

inline Kinds collectives(const Graph& program) {
  Kinds kinds;
  for (const Node& node : program.nodes) {
    const Collective* collective = collective_of(node);
    if (collective != nullptr && collective->half != Collective::Half::gather) ++kinds[to_string(collective->kind)];
  }
  kinds.erase("none");
  return kinds;
}

}  // namespace plait::testing
