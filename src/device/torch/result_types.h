// The types of an op's results: what a shape function says, or else its Meta kernel, corrected where the real
// kernel does otherwise.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>

#include "device/torch/op_traits.h"

namespace plait {

class NamedArguments {
 public:
  NamedArguments(const c10::FunctionSchema& schema, const torch::jit::Stack& values)
      : schema_(schema), values_(values) {}

  const torch::jit::Stack& all() const { return values_; }
  // None if the op has no such argument.
  c10::IValue operator[](const std::string& name) const;
  // Undefined for None.
  at::Tensor tensor(const std::string& name) const;
  // One integer, a list of them, or none.
  std::vector<int64_t> integers(const std::string& name) const;

 private:
  const c10::FunctionSchema& schema_;
  const torch::jit::Stack& values_;
};

// The op's returns, on the meta device. It resizes the `out=` arguments. Gives nothing if the call is refused.
std::optional<torch::jit::Stack> result_types(const c10::OperatorHandle& op, const OpTraits& traits,
                                              const NamedArguments& arguments);

// Whether the op writes to an argument though its schema does not say so.
bool secretly_writes(const std::string& family, const NamedArguments& arguments, const std::string& name);

}  // namespace plait
