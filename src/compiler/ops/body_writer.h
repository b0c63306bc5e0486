// Writes the scalar ops that stand for one node of a fused op.
#pragma once

#include <functional>
#include <map>

#include "compiler/ops/op.h"
#include "ir/fusion_body.h"

namespace plait {

class BodyWriter;

// A scalar op's value. Arithmetic on numbers alone is the host's, and gives a number.
struct Element {
  BodyWriter* writer = nullptr;
  int index = -1;

  Element map(ScalarOp op, Element b = {nullptr, -1}, Element c = {nullptr, -1}) const;
  Element like(double value) const;

  Element operator-() const { return map(ScalarOp::neg); }
  Element operator+(Element other) const { return map(ScalarOp::add, other); }
  Element operator-(Element other) const { return map(ScalarOp::sub, other); }
  Element operator*(Element other) const { return map(ScalarOp::mul, other); }
  Element operator/(Element other) const { return map(ScalarOp::div, other); }
  Element operator*(double value) const { return *this * like(value); }
  Element operator<(Element other) const { return map(ScalarOp::lt, other); }
  Element operator<=(Element other) const { return map(ScalarOp::le, other); }
  Element one_minus() const { return like(1) - *this; }
  Element times_plus(Element factor, Element added) const { return map(ScalarOp::fma, factor, added); }
  Element select(Element if_true, Element if_false) const { return map(ScalarOp::select, if_true, if_false); }
};

Width width_of(const Value& value);

class BodyWriter {
 public:
  // The node that is being written.
  struct Current {
    const Node* node = nullptr;
    // Of the tensor that it walks.
    Width width{};
    RowMap rows{};
    // Whether it computes in integers.
    bool is_integer = false;
    // Gives an operand's element, by its index.
    std::function<Element(int)> operand{};
  };

  explicit BodyWriter(const Graph& program) : program_(program) {}

  // For an op's fusion rule. A tensor or a number among its arguments, as it is or as the op computes with it.
  Element given(std::string_view name, double otherwise = 0);
  Element argument(std::string_view name, double otherwise = 0);
  Element operand(int index) const { return current.operand(index); }
  // Lifted integers, such as a slice's start.
  Element integer(std::string_view name);
  // A number that is refused if the dtype cannot hold it.
  Element filler(std::string_view name, DType dtype);
  Element constant(double value, bool is_integer = false);
  Element apply(ScalarOp code, Element a, Element b = {}, Element c = {});
  // As a value of that dtype would be held.
  Element convert(Element x, DType dtype);
  Element as(Element x, bool is_integer);
  // With as many columns as the node walks, or as given.
  Element widened(Element x) { return widened(x, current.width); }
  Element widened(Element x, const Width& width);
  // An op that changes the width.
  Element with_width(const Width& width, ScalarOp code, Element a, Element b = {}, Element c = {});
  // Each element's index in the whole tensor that the node walks, and along its last dimension alone.
  Element bernoulli(Element seed, Element call, Element probability);
  Element column();
  const Graph& program() const { return program_; }

  // For the fusion pass.
  Element load(const Value& value, const RowMap& rows);
  // `x` is a sum over rows, or else is stored at `rows`.
  void store(Element x, const Value& value, const RowMap& rows);
  // Without the ops that no result needs. `loads` says which of the calls of `load` remain.
  std::vector<FusionBody::Op> finish(std::vector<bool>& loads) &&;
  const FusionBody::Op& op(Element x) const { return ops_[x.index]; }

  Current current;

 private:
  Element append(FusionBody::Op op);
  Element number(std::string_view name, double otherwise, bool is_integer, DType checked = DType::absent);

  const Graph& program_;
  std::vector<FusionBody::Op> ops_;
};

}  // namespace plait
