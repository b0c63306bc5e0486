// Writes the nodes that replace one op. They work on whole tensors, so a decomposition holds no sharding logic.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "compiler/ops/op_info.h"

namespace plait {

class Builder;

// A value under construction, or none.
class Expr {
 public:
  Expr() = default;
  Expr(Builder& builder, ValueId id) : builder_(&builder), id_(id) {}

  explicit operator bool() const { return builder_ != nullptr; }
  ValueId id() const { return id_; }
  TensorType type() const;
  Shape shape() const { return type().shape; }

  Expr to(DType dtype) const;
  Expr reshape(const Shape& shape) const;
  // A pointwise ATen op of one tensor, such as "exp".
  Expr map(const std::string& op) const;
  // A pointwise ATen op of two, with broadcasting. The result has this one's dtype, unless another is given.
  Expr zip(const std::string& op, const Expr& other, DType dtype = DType::absent) const;
  Expr zip(const std::string& op, const Attribute& scalar, const std::string& name = "other") const;
  // "sum", "amax" or "amin"; the dimensions stay, with size 1.
  Expr reduce(const std::string& op, const Shape& dims) const;
  Expr sum(const Shape& dims) const { return reduce("sum.dim_IntList", dims); }
  Expr mean(const Shape& dims) const;
  // In float64: the mean, and the sum of the squared distances from it. Neither overflows, nor loses digits to an
  // offset.
  std::pair<Expr, Expr> moments(const Shape& dims) const;

  Expr operator+(const Expr& other) const { return zip("add.Tensor", other); }
  Expr operator-(const Expr& other) const { return zip("sub.Tensor", other); }
  Expr operator*(const Expr& other) const { return zip("mul.Tensor", other); }
  Expr operator/(const Expr& other) const { return zip("div.Tensor", other); }
  Expr operator+(double scalar) const { return zip("add.Scalar", scalar); }
  Expr operator*(double scalar) const { return zip("mul.Scalar", scalar); }
  Expr operator/(double scalar) const { return zip("div.Scalar", scalar); }

 private:
  Builder* builder_ = nullptr;
  ValueId id_ = -1;
};

class Builder {
 public:
  using Arguments = std::vector<std::pair<std::string, std::variant<Attribute, Expr>>>;

  // New nodes go to the end of `graph`, and take their origin, line and scalars from `replaced`.
  Builder(Graph& graph, const Node& replaced) : graph_(graph), replaced_(replaced) {}

  // An operand of the replaced node, as it is or in the type that kernels would compute in.
  Expr operand(std::string_view name);
  Expr wide(std::string_view name);

  Expr emit(Call call, std::vector<ValueId> operands, const TensorType& type);
  std::vector<Expr> call(const std::string& op, const Arguments& arguments, const std::vector<TensorType>& types,
                         bool pointwise = false);
  // Calls the functional form of the replaced op, with some arguments changed.
  std::vector<Expr> call_again(const std::string& op, Arguments changes, const std::vector<TensorType>& types);
  Expr arange(int64_t length, const Attribute& start, int64_t step);
  // Changes the call of the last node.
  void amend(const std::function<void(Call&)>& change);

  // Writes the decomposition, and makes what it gives the replaced node's results.
  void replace(const Op& op, const Decomposition& decomposition);

  const Graph& graph() const { return graph_; }

 private:
  void append(Call call, std::vector<ValueId> operands, std::vector<ValueId> results);

  Graph& graph_;
  const Node& replaced_;
};

}  // namespace plait
