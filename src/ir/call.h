// An op with its arguments, apart from which values its tensors are. Nodes share calls.
#pragma once

#include <complex>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/collective.h"
#include "ir/fusion_body.h"
#include "ir/type.h"
#include "sharding/sharding.h"

namespace plait {

// The node's operand with this index; -1 within a list stands for None.
struct Operand {
  int index;

  bool operator==(const Operand&) const = default;
};
using Operands = std::vector<Operand>;

// A number that is given when the program runs, so that changing it compiles nothing.
// It is the program's scalar `Node::first_scalar + index`.
struct Lifted {
  int index;
  // Of the number, for an ATen op.
  DType dtype = DType::absent;

  bool operator==(const Lifted&) const = default;
};

// An `out=` argument: a new tensor whose earlier content is not read.
struct Fresh {
  bool operator==(const Fresh&) const = default;
};

// Sizes that differ by device: each device takes its own tile's size.
struct LocalSizes {
  Shape sizes;
  Sharding sharding;

  bool operator==(const LocalSizes&) const = default;
};

using Attribute = std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, Shape,
                               std::vector<double>, DType, Operand, Operands, Lifted, Fresh, LocalSizes, Collective,
                               std::shared_ptr<const FusionBodies>>;

struct Argument {
  std::string name;
  Attribute value;
  // If the op writes to this tensor (or list of them), the result that is its new value (or the first of them).
  int written_result = -1;

  bool operator==(const Argument&) const = default;
};

struct Call {
  // An ATen op as its schema names it ("aten::add_.Tensor"), or one of plait's own (see ops.h).
  std::string op;
  // Those that are left out take the schema's defaults.
  std::vector<Argument> arguments{};
  // Whether ATen tags the op, or its functional form, as pointwise.
  bool pointwise = false;
  // Whether its indices were shown to be in bounds when it was recorded.
  bool in_bounds = false;

  const Argument* find(std::string_view name) const;
  // Replaces or adds an argument.
  void set(const std::string& name, Attribute value);
  // Whether the op writes to the node's operand with this index.
  bool writes(int operand) const;

  bool operator==(const Call&) const = default;
};

using CallPtr = std::shared_ptr<const Call>;

// What all the forms of an op have in common: "add" for "aten::add_.Tensor". plait's own ops keep their prefix.
std::string_view op_family(std::string_view op);

}  // namespace plait
