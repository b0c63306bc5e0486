// A node as rules read it: by the names in its ATen schema, so that one rule serves every overload.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace plait {

// One dimension of one of a node's tensors. Slots number the operands, then the results.
struct Site {
  int slot = -1;
  int64_t dim = 0;
  int64_t size = 0;

  bool exists() const { return slot >= 0; }
};

// One of a node's tensors, or none.
struct Slot {
  int index = -1;
  TensorType type;

  explicit operator bool() const { return index >= 0; }
  int64_t rank() const { return type.rank(); }
  // A negative dimension counts from the end. One that the tensor lacks gives a site that does not exist.
  Site operator[](int64_t dim) const;
};

// The shape that both broadcast to.
Shape broadcast(Shape a, Shape b);

class Op {
 public:
  Op(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  const Node& node() const { return node_; }
  std::string_view family() const { return op_family(node_.call->op); }

  Slot slot(int index) const;
  Slot tensor(std::string_view name) const;
  std::vector<Slot> tensors(std::string_view name) const;
  Slot result(int index = 0) const;
  std::vector<Slot> operands() const;
  std::vector<Slot> results() const;
  std::vector<Slot> operands_and_results() const;

  const Value& value(const Slot& tensor) const;
  // In a partitioned program: the shape of the largest shard, and its elements.
  Shape shard(const Slot& tensor) const;
  double shard_elements(const Slot& tensor) const { return static_cast<double>(product(shard(tensor))); }

  // None for an argument that the overload lacks.
  const Attribute& attribute(std::string_view name) const;
  bool has(std::string_view name) const { return !std::holds_alternative<std::monostate>(attribute(name)); }
  bool flag(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t otherwise = 0) const;
  double number(std::string_view name, double otherwise = 0) const;
  // A list, or a single integer as a list.
  Shape integers(std::string_view name) const;
  // The same as dimensions of a tensor of that rank, counted from the front.
  Shape dims(std::string_view name, int64_t rank) const;

 private:
  const Graph& graph_;
  const Node& node_;
};

}  // namespace plait
