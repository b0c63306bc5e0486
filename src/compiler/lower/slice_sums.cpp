#include "compiler/lower/slice_sums.h"

#include <algorithm>
#include <utility>

#include "compiler/ops/op.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A larger slice is better left to fusion.
constexpr int64_t kLeastSlices = 4;

Call slice_of(const Call& update) {
  Call slice{ops::kSlice, update.arguments};
  std::erase_if(slice.arguments, [](const Argument& argument) { return argument.name == "update"; });
  slice.arguments[0].written_result = -1;
  return slice;
}

}  // namespace

Graph add_slices_in_place(Graph program) {
  const std::vector<Node> nodes = std::exchange(program.nodes, {});
  std::vector<const Node*> makers(program.values.size());
  const auto padding_of = [&](const Node& sum) -> const Node* {
    const bool adds =
        sum.scope.phase == Phase::backward && sum.operands.size() == 2 && op_family(sum.call->op) == "add";
    const Node* padding = adds ? makers[sum.operands[1]] : nullptr;
    if (padding == nullptr || !padding->is(ops::kUpdateSlice)) return nullptr;
    const Node* zeros = makers[padding->operands[0]];
    const Value& total = program.values[sum.results[0]];
    const auto is_like_total = [&](ValueId id) {
      return program.type(id) == total.type && program.values[id].sharding == total.sharding;
    };
    const bool suits = zeros != nullptr && zeros->is(ops::kFull) && Op(program, *zeros).integer("value", 1) == 0 &&
                       std::ranges::all_of(sum.operands, is_like_total) &&
                       kLeastSlices * program.type(padding->operands[1]).bytes() <= total.type.bytes();
    return suits ? padding : nullptr;
  };
  for (const Node& node : nodes) {
    for (const ValueId id : node.results) makers[id] = &node;
    const Node* padding = padding_of(node);
    if (padding == nullptr) {
      program.nodes.push_back(node);
      continue;
    }
    const auto add = [&](Node like, std::vector<ValueId> operands, ValueId result) {
      like.operands = std::move(operands);
      like.results = {result};
      return program.nodes.emplace_back(std::move(like)).results[0];
    };
    Value part = program.values[padding->operands[1]];
    part.constraint = nullptr;
    Node slice = *padding;
    slice.call = std::make_shared<Call>(slice_of(*padding->call));
    const ValueId before = add(std::move(slice), {node.operands[0]}, program.add_value(part));
    const ValueId after = add(node, {before, padding->operands[1]}, program.add_value(part));
    add(*padding, {node.operands[0], after}, node.results[0]);
  }
  return program;
}

}  // namespace plait
