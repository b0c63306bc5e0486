// Convolutions split by batch, by group, and within a group by input and output channel.
#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

// The tensors that have the shape of the input, the weight, the output and the bias.
struct Roles {
  std::vector<Slot> inputs;
  std::vector<Slot> weights;
  std::vector<Slot> outputs;
  Slot bias;
};

Rule convolution_rule(const Op& op, const Roles& roles) {
  Rule rule(op);
  const Slot& input = roles.inputs[0];
  const Slot& output = roles.outputs[0];
  if (product(input.type.shape) == 0 || product(output.type.shape) == 0) return rule;
  rule.tie(sites_at(roles.inputs, 0) + sites_at(roles.outputs, 0));

  // A weight is [groups * out, in, ...], and that of a transposed convolution [groups * in, out, ...].
  const int64_t in_dim = op.flag("transposed") ? 0 : 1;
  const std::vector<Site> in = sites_at(roles.inputs, 1);
  const std::vector<Site> out = sites_at(roles.outputs, 1) + std::vector{roles.bias[0]};
  const int64_t groups = op.integer("groups");
  if (groups > 1) {
    const int factor = rule.tie_part(in + out + sites_at(roles.weights, 0), groups);
    rule.size_arguments.push_back({"groups", {{factor}}, {groups}});
  }
  // The bias would count once for each device that has some of the input channels.
  rule.tie_part(in + sites_at(roles.weights, in_dim), input[1].size / groups,
                roles.bias ? Split::by_decomposing : Split::free);
  rule.tie_part(out + sites_at(roles.weights, 1 - in_dim), output[1].size / groups);
  return rule;
}

std::optional<Rule> convolution(const Op& op) {
  return convolution_rule(op, {{op.tensor("input")}, {op.tensor("weight")}, {op.result()}, op.tensor("bias")});
}

std::vector<Expr> add_bias_afterwards(const Op& op, Builder& builder) {
  const TensorType type{op.result().type.shape, builder.graph().partial_type(op.result().type.dtype)};
  const auto wide = [&](const char* name) { return builder.operand(name).to(type.dtype); };
  Shape channels(type.rank(), 1);
  channels[1] = type.shape[1];
  const Builder::Arguments changes{{"input", wide("input")}, {"weight", wide("weight")}, {"bias", Expr()}};
  return {builder.call_again("aten::convolution", changes, {type})[0] + wide("bias").reshape(channels)};
}

std::optional<Rule> convolution_backward(const Op& op) {
  Rule rule = convolution_rule(op, {{op.tensor("input"), op.result(0)},
                                    {op.tensor("weight"), op.result(1)},
                                    {op.tensor("grad_output")},
                                    op.result(2)});
  if (op.result(2)) rule.localize("bias_sizes", op.result(2));
  return rule;
}

std::vector<Expr> sum_bias_gradient_apart(const Op& op, Builder& builder) {
  Shape mask = op.integers("output_mask");
  mask[2] = 0;
  std::vector<Expr> results = builder.call_again("aten::convolution_backward", {{"output_mask", mask}},
                                                 {op.result(0).type, op.result(1).type, {}});
  results[2] = builder.wide("grad_output").sum(other_dims({1}, op.tensor("grad_output").rank()));
  return results;
}

// Each example's patches come from that example alone.
std::optional<Rule> patches(const Op& op) {
  Rule rule(op);
  const Slot image = op.family() == "im2col" ? op.tensor("self") : op.result();
  if (image.rank() == 4) rule.tie(sites_at(op.operands_and_results(), 0));
  return rule;
}

double flops(const Op& op) {
  const Slot gradient = op.tensor("grad_output");
  const Slot weight = op.tensor("weight");
  const Slot image = op.flag("transposed") ? op.tensor("input") : gradient ? gradient : op.result();
  const double passes = gradient ? (op.result(0) ? 1 : 0) + (op.result(1) ? 1 : 0) : 1;
  return 2 * passes * op.shard_elements(image) * op.shard_elements(weight) /
         static_cast<double>(std::max<int64_t>(op.shard(weight)[0], 1));
}

}  // namespace

void add_convolution(OpTable& table) {
  table.add({"convolution"}, convolution, add_bias_afterwards);
  table.add({"convolution_backward"}, convolution_backward, sum_bias_gradient_apart);
  table.add({"im2col", "col2im"}, patches);
  table.set({"convolution", "convolution_backward"}, &OpInfo::flops, flops);
}

}  // namespace plait::rules
