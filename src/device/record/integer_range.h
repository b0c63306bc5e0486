// What is known on the host of an integer tensor's elements. Indices that it shows to be in bounds need no check
// when they are used, and those that it shows not to be are refused at the call, where PyTorch would refuse them.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

#include "compiler/ops/op_info.h"

namespace plait {

// Each element is `least`, or is from `next` to `greatest`. So labels and the -100 that marks an ignored one fit in
// one.
struct IntegerRange {
  int64_t least;
  int64_t next;
  int64_t greatest;
  // Whether those three are elements.
  bool is_exact = false;

  // There is at least one.
  static IntegerRange of(std::span<const int64_t> elements);

  // One of the three that is out of bounds, if any is.
  std::optional<int64_t> outside(const IndexBounds& bounds) const;
};

struct RangedOperand {
  const TensorType* type;
  std::optional<IntegerRange> range;
};

// For one result of a call, which is an int64 with elements.
std::optional<IntegerRange> range_of_result(const Call& call, int result, const TensorType& type,
                                            c10::ArrayRef<RangedOperand> operands,
                                            c10::ArrayRef<c10::IValue> scalars);

}  // namespace plait
