// Partitions a matmul for 512 devices that are not there. It links no PyTorch.
#include <plait/compiler/compile.h>
#include <plait/sharding/mesh.h>

#include <iostream>

int main() {
  const plait::Mesh mesh = plait::Mesh::of_sizes({{"dp", 64}, {"tp", 8}}, 512);
  plait::Graph graph;
  const auto input = [&](const plait::Shape& shape, const plait::PartitionSpec& spec) {
    const auto constraint = std::make_shared<plait::Constraint>(mesh.sharding(spec, shape, "input"));
    return graph.add_input({{shape, plait::DType::float32}, constraint});
  };
  const plait::ValueId x = input({4096, 1024}, {"dp", "tp"});
  const plait::ValueId w = input({1024, 256}, {"tp", {}});
  const plait::ValueId y = graph.add_value({{{4096, 256}, plait::DType::float32}});
  const plait::Call mm{"aten::mm", {{"self", plait::Operand{0}}, {"mat2", plait::Operand{1}}}};
  graph.nodes.push_back({std::make_shared<plait::Call>(mm), {x, w}, {y}});
  graph.outputs = {y};
  std::cout << to_string(plait::compile(graph));
}
