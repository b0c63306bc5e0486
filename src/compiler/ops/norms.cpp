#include <algorithm>

#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

Expr affine(Expr x, const Expr& weight, const Expr& bias) {
  if (weight) x = x * weight;
  return bias ? x + bias : x;
}

// The gradient of x, given that of the normalised value.
Expr through_normalization(const Expr& grad, const Expr& value, const Expr& inverse_deviation, const Shape& dims) {
  return (grad - grad.mean(dims) - value * (grad * value).mean(dims)) * inverse_deviation;
}

// ---- Layer norm

Shape batch_dims(const Op& op) { return iota(op.tensor("input").rank() - op.integers("normalized_shape").size()); }
Shape feature_dims(const Op& op) { return other_dims(batch_dims(op), op.tensor("input").rank()); }

Rule layer_norm_rule(const Op& op, const std::vector<Slot>& by_row, const std::vector<Slot>& by_feature) {
  Rule rule(op);
  for (const int64_t d : batch_dims(op)) rule.tie(sites_at(by_row, d));
  const int64_t rank = op.tensor("input").rank();
  for (const int64_t d : feature_dims(op)) rule.tie(sites_at(by_feature, d - rank), Split::by_decomposing);
  return rule;
}

std::optional<Rule> layer_norm(const Op& op) {
  const Slot input = op.tensor("input");
  return layer_norm_rule(op, {input, op.result(0), op.result(1), op.result(2)},
                         {input, op.result(0), op.tensor("weight"), op.tensor("bias")});
}

std::vector<Expr> decompose_layer_norm(const Op& op, Builder& builder) {
  const Shape dims = feature_dims(op);
  const Expr x = builder.wide("input");
  // A first mean, whose sum cannot overflow, and then its rounding error, which beside a small spread is not small.
  const Expr rough = (x * (1 / static_cast<double>(product(permuted(x.shape(), dims))))).sum(dims);
  const Expr shifted = x - rough;
  const Expr error = shifted.mean(dims);
  const Expr centred = shifted - error;
  const Expr inverse_deviation = ((centred * centred).mean(dims) + op.number("eps")).map("rsqrt");
  return {affine(centred * inverse_deviation, builder.wide("weight"), builder.wide("bias")), rough + error,
          inverse_deviation};
}

std::optional<Rule> layer_norm_backward(const Op& op) {
  const Slot grad = op.tensor("grad_out");
  const Slot input = op.tensor("input");
  return layer_norm_rule(
      op, {grad, input, op.tensor("mean"), op.tensor("rstd"), op.result(0)},
      {grad, input, op.tensor("weight"), op.tensor("bias"), op.result(0), op.result(1), op.result(2)});
}

std::vector<Expr> decompose_layer_norm_backward(const Op& op, Builder& builder) {
  const Expr grad = builder.wide("grad_out");
  const Expr inverse_deviation = builder.wide("rstd");
  const Expr value = (builder.wide("input") - builder.wide("mean")) * inverse_deviation;
  return {
      through_normalization(affine(grad, builder.wide("weight"), {}), value, inverse_deviation, feature_dims(op)),
      (grad * value).sum(batch_dims(op)), grad.sum(batch_dims(op))};
}

// ---- Batch norm

bool uses_batch_statistics(const Op& op) { return op.flag("training") || op.flag("train"); }
Shape all_but_channels(const Op& op) { return other_dims({1}, op.tensor("input").rank()); }

// For forward and backward alike: tensors have the input's shape, or one element a channel.
std::optional<Rule> batch_norm(const Op& op) {
  Rule rule(op);
  std::vector<Slot> full;
  std::vector<Site> channels;
  for (const Slot& tensor : op.operands_and_results()) {
    if (tensor.rank() > 1) full.push_back(tensor);
    if (product(tensor.type.shape) > 0) channels.push_back(tensor[tensor.rank() > 1 ? 1 : 0]);
  }
  if (product(op.tensor("input").type.shape) == 0) return rule;
  rule.tie(channels);
  for (const int64_t d : all_but_channels(op)) {
    rule.tie(sites_at(full, d), uses_batch_statistics(op) ? Split::by_decomposing : Split::free);
  }
  return rule;
}

// A tensor with one element a channel, shaped to broadcast.
Expr per_channel(const Op& op, Builder& builder, const char* name) {
  const Expr x = builder.wide(name);
  Shape shape(op.tensor("input").rank(), 1);
  shape[1] = op.tensor("input").type.shape[1];
  return x ? x.reshape(shape) : x;
}

std::vector<Expr> decompose_batch_norm(const Op& op, Builder& builder) {
  const Shape dims = all_but_channels(op);
  const auto count = static_cast<double>(product(permuted(op.tensor("input").type.shape, dims)));
  const auto [exact_mean, squares] = builder.operand("input").moments(dims);
  const Expr x = builder.wide("input");
  const Expr mean = exact_mean.to(x.type().dtype);
  const Expr inverse_deviation = (squares / count + op.number("eps")).map("rsqrt").to(x.type().dtype);
  const Expr scale = affine(inverse_deviation, per_channel(op, builder, "weight"), {});
  std::vector results{affine(x - mean, scale, per_channel(op, builder, "bias")), mean, inverse_deviation};
  const double momentum = op.number("momentum");
  const auto update = [&](const char* name, const Expr& statistic) {
    if (const Expr running = per_channel(op, builder, name))
      results.push_back(running.to(DType::float64) * (1 - momentum) + statistic * momentum);
  };
  update("running_mean", exact_mean);
  update("running_var", squares / (count - 1));
  return results;
}

std::vector<Expr> decompose_batch_norm_backward(const Op& op, Builder& builder) {
  const Shape dims = all_but_channels(op);
  const auto count = static_cast<double>(product(permuted(op.tensor("input").type.shape, dims)));
  const Expr grad = builder.wide("grad_out");
  const Expr inverse_deviation = per_channel(op, builder, "save_invstd");
  const Expr value = (builder.wide("input") - per_channel(op, builder, "save_mean")) * inverse_deviation;
  const Expr grad_weight = (grad * value).sum(dims);
  const Expr grad_bias = grad.sum(dims);
  const Expr scale = affine(inverse_deviation, per_channel(op, builder, "weight"), {});
  return {(grad - grad_bias / count - value * (grad_weight / count)) * scale, grad_weight, grad_bias};
}

// ---- Group norm: the batch, and whole groups of channels.

std::optional<Rule> group_norm(const Op& op) {
  Rule rule(op);
  const Slot input = op.tensor("input");
  if (product(input.type.shape) == 0) return rule;
  const bool is_backward = static_cast<bool>(op.tensor("grad_out"));
  const std::vector<Slot> full{input, op.tensor("grad_out"), op.result(0)};
  const std::vector<Slot> statistics =
      is_backward ? std::vector{op.tensor("mean"), op.tensor("rstd")} : std::vector{op.result(1), op.result(2)};
  const std::vector<Slot> vectors = is_backward ? std::vector{op.tensor("weight"), op.result(1), op.result(2)}
                                                : std::vector{op.tensor("weight"), op.tensor("bias")};
  rule.tie(sites_at(full, 0) + sites_at(statistics, 0));
  const std::vector<Site> channels = sites_at(full, 1) + sites_at(vectors, 0);
  const int64_t groups = op.integer("group");
  rule.tie_part(channels + sites_at(statistics, 1), groups);
  rule.tie_part(channels, input[1].size / groups, Split::never);
  rule.localize("N", {input[0]});
  rule.localize("C", {input[1]});
  rule.localize("group", {statistics[0][1]});
  return rule;
}

// Each slice along `dim` is scaled by its own norm.
std::optional<Rule> by_slice(const Op& op) {
  Rule rule(op);
  const std::vector<Slot> tensors = op.operands_and_results();
  if (std::ranges::all_of(tensors, [&](const Slot& tensor) { return tensor.rank() == tensors[0].rank(); })) {
    rule.tie(sites_at(tensors, op.integer("dim")));
  }
  return rule;
}

}  // namespace

void add_norms(OpTable& table) {
  table.add({"native_layer_norm"}, layer_norm, decompose_layer_norm);
  table.add({"native_layer_norm_backward"}, layer_norm_backward, decompose_layer_norm_backward);
  table.set({"native_layer_norm", "native_layer_norm_backward"}, &OpInfo::fuses_decomposed,
            [](const Op& op) { return feature_dims(op).size() == 1; });
  table.add({"native_batch_norm", "_native_batch_norm_legit"}, batch_norm, decompose_batch_norm);
  table.add({"native_batch_norm_backward"}, batch_norm, decompose_batch_norm_backward);
  table.add({"_weight_norm_interface", "_weight_norm_interface_backward", "renorm"}, by_slice);
  table.add({"native_group_norm", "native_group_norm_backward"}, group_norm);
}

}  // namespace plait::rules
