#include "compiler/analysis/growth.h"

namespace plait {

Growth growth_after(const Graph& program, std::span<const Instruction> rest, int64_t device) {
  using enum Instruction::Kind;
  std::vector<bool> is_a_view(program.values.size());
  Shape tile(program.values.size());
  for (const Node& node : program.nodes) {
    for (const ValueId id : node.results) tile[id] = node.tile;
    if (is_view(node)) is_a_view[node.results[0]] = true;
  }
  const auto bytes = [&](ValueId id) {
    const Value& value = program.values[id];
    if (is_a_view[id] || value.on_host || value.type.dtype == DType::absent || !value.sharding.stage.has(device))
      return int64_t{0};
    return product(local_shape(value.sharding, value.type.shape, device + tile[id])) *
           element_bytes(value.type.dtype);
  };

  // The inputs that nothing reads any more go at once.
  std::vector<bool> lives = output_flags(program);
  for (const auto& [kind, subject] : rest) {
    if (kind == free) lives[subject] = true;
  }
  int64_t level = 0;
  for (const ValueId id : program.inputs) level -= lives[id] ? 0 : bytes(id);

  Growth most;
  const Node* first = nullptr;
  const Node* last = nullptr;
  for (size_t i = 0; i < rest.size(); ++i) {
    const auto [kind, subject] = rest[i];
    if (kind == free) level -= bytes(subject);
    if (kind == compute || kind == done) {
      last = &program.nodes[subject];
      if (first == nullptr) first = last;
      for (const ValueId id : last->results) level += bytes(id);
    }
    const bool has_freed_all = i + 1 == rest.size() || rest[i + 1].kind != free;
    if (last != nullptr && has_freed_all && level > most.bytes)
      most = {level, (last->scope.phase == Phase::update ? first : last)->origin};
  }
  return most;
}

}  // namespace plait
