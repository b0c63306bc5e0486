#include <algorithm>

#include "compiler/ops/families.h"
#include "ir/ops.h"

namespace plait::rules {

Rule broadcasting(const Op& op, Split split) {
  Rule rule(op);
  const std::vector<Slot> tensors = op.operands_and_results();
  int64_t rank = 0;
  for (const Slot& tensor : tensors) rank = std::max(rank, tensor.rank());
  for (int64_t d = -rank; d < 0; ++d) rule.tie_broadcast(sites_at(tensors, d), split);
  return rule;
}

std::optional<Rule> pointwise(const Op& op) {
  Rule rule = broadcasting(op);
  for (const Slot& result : op.results()) {
    for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
      if (rule.has_factor(result.index, factor)) continue;
      if (rule.factors[factor].size != 1) return std::nullopt;
      rule.factors[factor].split = Split::never;
    }
  }
  return rule;
}

namespace {

// With a scalar for `other`, each device would add it once.
std::optional<Rule> additive(const Op& op) {
  std::optional<Rule> rule = pointwise(op);
  const std::vector<Slot> operands = op.operands();
  const DType dtype = op.result().type.dtype;
  const size_t tensor_arguments = op.family() == "neg" ? 1 : 2;
  if (rule && operands.size() == tensor_arguments && dtype != DType::boolean) {
    rule->linear = std::ranges::all_of(operands, [&](const Slot& slot) { return slot.type.dtype == dtype; });
  }
  return rule;
}

std::optional<Rule> division(const Op& op) {
  std::optional<Rule> rule = pointwise(op);
  if (rule) rule->may_fail = is_integral(op.result().type.dtype);
  return rule;
}

std::optional<Rule> checking(const Op& op) {
  std::optional<Rule> rule = pointwise(op);
  if (rule) rule->may_fail = true;
  return rule;
}

std::vector<IndexBounds> must_be_true(const Op& op) {
  if (op.slot(0).type.dtype != DType::boolean) return {};
  const auto* message = std::get_if<std::string>(&op.attribute("assert_msg"));
  return {
      {0, 1, 1, message != nullptr ? *message : "Expected Tensor with single nonzero value, but got zero", false}};
}

}  // namespace

void add_pointwise(OpTable& table) {
  table.add({"add", "sub", "rsub", "neg"}, additive);
  table.add({"div", "floor_divide", "remainder", "fmod"}, division);
  table.add({"_assert_async"}, checking);

  // Pointwise in fact, though ATen does not tag them so.
  const OpTable::Names untagged{"zeros_like",
                                "ones_like",
                                "full_like",
                                "complex",
                                "polar",
                                "masked_fill",
                                "hardswish",
                                "log_sigmoid_forward",
                                "_prelu_kernel",
                                "_prelu_kernel_backward",
                                "elu_backward",
                                "hardshrink_backward",
                                "hardsigmoid_backward",
                                "hardswish_backward",
                                "hardtanh_backward",
                                "leaky_relu_backward",
                                "log_sigmoid_backward",
                                "mish_backward",
                                "softplus_backward",
                                "softshrink_backward",
                                "native_dropout_backward"};
  table.add(untagged, pointwise);
  table.set({"full_like", "masked_fill", "floor_divide"}, &OpInfo::lifted, {"fill_value", "value", "other"});
  table.set({"zeros_like", "ones_like", "full_like"}, &OpInfo::reads_only_types, true);
  table.set({"zeros_like"}, &OpInfo::fills_with, 0);
  table.set({"ones_like"}, &OpInfo::fills_with, 1);
  table.set({"native_dropout_backward"}, &OpInfo::lifted, {"scale"});
  table.set({"_assert_async"}, &OpInfo::index_bounds, must_be_true);

  table.add({ops::kConstrain, ops::kConvert, ops::kFull, ops::kArange, ops::kRandom}, pointwise);
}

}  // namespace plait::rules
