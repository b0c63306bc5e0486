#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

Shape row(const Op& op) { return op.dims("dim", op.slot(0).rank()); }

std::optional<Rule> over_rows(const Op& op) { return along(op, row(op), Split::by_decomposing); }

std::vector<Expr> softmax(const Op& op, Builder& builder) {
  const Expr x = builder.wide("self");
  const Expr shifted = x - x.reduce("amax", row(op));
  const Expr powers = shifted.map("exp");
  const Expr total = powers.sum(row(op));
  return {op.family() == "_softmax" ? powers / total : shifted - total.map("log")};
}

std::vector<Expr> softmax_backward(const Op& op, Builder& builder) {
  const Expr grad = builder.wide("grad_output");
  const Expr y = builder.wide("output");
  return {y * (grad - (grad * y).sum(row(op)))};
}

std::vector<Expr> log_softmax_backward(const Op& op, Builder& builder) {
  const Expr grad = builder.wide("grad_output");
  return {grad - builder.wide("output").map("exp") * grad.sum(row(op))};
}

}  // namespace

void add_softmax(OpTable& table) {
  table.add({"_softmax", "_log_softmax"}, over_rows, softmax);
  table.add({"_softmax_backward_data"}, over_rows, softmax_backward);
  table.add({"_log_softmax_backward_data"}, over_rows, log_softmax_backward);
  table.set({"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"},
            &OpInfo::fuses_decomposed, [](const Op& op) { return row(op) == Shape{op.slot(0).rank() - 1}; });
}

}  // namespace plait::rules
