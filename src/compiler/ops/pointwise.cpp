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

}  // namespace

void add_pointwise(RuleBook& book) {
  book.add({"add", "sub", "rsub", "neg"}, additive);
  book.add({"div", "floor_divide", "remainder", "fmod"}, division);
  book.add({"_assert_async"}, checking);

  // Pointwise in fact, though ATen does not tag them so.
  const RuleBook::Names untagged{"zeros_like",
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
  book.add(untagged, pointwise);
  book.lift({"full_like", "masked_fill", "floor_divide"}, {"fill_value", "value", "other"});

  // Recorded one parameter at a time.
  const RuleBook::Names optimizers{"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"};
  book.add(optimizers, pointwise);
  book.lift(optimizers, {"lr", "lr_decay", "beta1", "beta2", "momentum", "dampening", "weight_decay", "eps"});

  book.add({ops::kConstrain, ops::kConvert, ops::kFull, ops::kArange, ops::kRandom}, pointwise);
}

}  // namespace plait::rules
