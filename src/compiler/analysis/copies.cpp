#include "compiler/analysis/copies.h"

#include <algorithm>

#include "compiler/ops/op.h"
#include "ir/ops.h"
#include "ir/view.h"

namespace plait {
namespace {

Shape strides_in_order(const Shape& sizes, const Shape& order) {
  return permuted(contiguous_strides(permuted(sizes, order)), inverse_permutation(order));
}

// Each new dimension must lie within one run of evenly spaced elements.
bool reshape_in_place(const Geometry& from, Geometry& to) {
  auto next = std::ssize(from.sizes);
  int64_t left = 1;
  int64_t stride = 1;
  for (size_t d = to.sizes.size(); d-- > 0;) {
    while (left % to.sizes[d] != 0) {
      if (from.sizes[--next] == 1) continue;
      if (left > 1 && from.strides[next] != stride * left) return false;
      if (left == 1) stride = from.strides[next];
      left *= from.sizes[next];
    }
    to.strides[d] = stride;
    stride *= to.sizes[d];
    left /= to.sizes[d];
  }
  return true;
}

void follow_bodies(const Node& node, std::vector<Geometry>& shards) {
  auto operand = node.operands.begin();
  auto result = node.results.begin();
  for (const FusionBody& body : ops::bodies_of(*node.call)) {
    std::vector<Geometry> operands;
    std::vector<Shape> shapes;
    while (operands.size() < body.operand_count()) operands.push_back(shards[*operand++]);
    while (shapes.size() < body.result_count()) shapes.push_back(shards[result[std::ssize(shapes)]].sizes);
    for (Geometry& made : Walk(body, operands, shapes, 0).results) shards[*result++] = std::move(made);
  }
}

}  // namespace

ShardLayouts follow_strides(const Graph& program) {
  std::vector<Geometry> shards;
  for (const Value& value : program.values) {
    const Shape sizes =
        value.sharding.dims.empty() ? value.type.shape : local_shape(value.sharding, value.type.shape, 0);
    shards.push_back({sizes, contiguous_strides(sizes)});
  }
  std::vector<bool> copies(program.nodes.size());
  for (size_t n = 0; n < copies.size(); ++n) {
    const Node& node = program.nodes[n];
    if (node.is(ops::kFused)) follow_bodies(node, shards);
    if (node.is(ops::kFused) || node.operands.empty() || node.results.empty()) continue;
    const Op op(program, node);
    const Geometry& from = shards[node.operands[0]];
    Geometry& to = shards[node.results[0]];
    const size_t added = to.sizes.size() - from.sizes.size();
    if (node.is(ops::kReshape)) {
      copies[n] = product(to.sizes) > 0 && !reshape_in_place(from, to);
      if (copies[n]) to.strides = contiguous_strides(to.sizes);
    } else if (node.is(ops::kPermute)) {
      to.strides = permuted(from.strides, op.integers("dims"));
    } else if (node.is(ops::kTakeTile) || is_transfer(node)) {
      to.strides = from.strides;
    } else if (node.is(ops::kSlice)) {
      std::ranges::transform(from.strides, op.integers("steps"), to.strides.begin(), std::multiplies<>());
    } else if (node.is(ops::kExpand)) {
      for (size_t d = 0; d < to.sizes.size(); ++d)
        to.strides[d] = d >= added && from.sizes[d - added] == to.sizes[d] ? from.strides[d - added] : 0;
    } else if (node.is(ops::kAttention) || node.is(ops::kAttentionBackward)) {
      for (const ValueId id : node.results) {
        if (shards[id].sizes.size() == 4) shards[id].strides = strides_in_order(shards[id].sizes, {0, 2, 1, 3});
      }
    } else if (added == 0 && (node.call->pointwise || node.is(ops::kConvert) || collective_of(node) != nullptr)) {
      to.strides = strides_in_order(to.sizes, stride_order(from.sizes, from.strides));
    }
  }
  return {std::move(shards), std::move(copies)};
}

}  // namespace plait
