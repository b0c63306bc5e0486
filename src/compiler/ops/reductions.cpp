#include <algorithm>
#include <cmath>

#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

// No dimensions means all of them, except to `any` and `all`, for which only None does.
Shape reduced_dims(const Op& op) {
  const int64_t rank = op.slot(0).rank();
  if (rank == 0) return {};
  const Shape dims = op.dims("dim", rank);
  const bool takes_empty_list = op.has("dim") && (op.family() == "any" || op.family() == "all");
  return dims.empty() && !takes_empty_list ? iota(rank) : dims;
}

Rule reducing(const Op& op, Split split, Reduction reduction = Reduction::sum) {
  Rule rule(op);
  rule.reduction = reduction;
  const Slot input = op.slot(0);
  // A failure or a NaN over no elements is the kernel's to give.
  if (product(input.type.shape) == 0) return rule;
  const Shape dims = reduced_dims(op);
  const bool keeps_dims = op.result().rank() == input.rank();
  int64_t kept = 0;
  for (int64_t d = 0; d < input.rank(); ++d) {
    if (std::ranges::count(dims, d) > 0) {
      rule.tie({input[d]}, split);
    } else {
      std::vector<Site> sites = sites_at(op.results(), keeps_dims ? d : kept++);
      sites.push_back(input[d]);
      rule.tie(sites);
    }
  }
  return rule;
}

RuleMaker reduces(Split split, Reduction reduction = Reduction::sum) {
  return [=](const Op& op) -> std::optional<Rule> {
    const bool real = !is_complex(op.slot(0).type.dtype) && !is_complex(op.result().type.dtype);
    return reducing(op, real || split == Split::free ? split : Split::never, reduction);
  };
}

std::optional<Rule> sum(const Op& op) {
  Rule rule = reducing(op, Split::free);
  rule.linear = op.slot(0).type.dtype == op.result().type.dtype;
  return rule;
}

// `max` and `min` are three ops: of two tensors, of all elements, and along a dimension with indices.
RuleMaker extremum(Reduction reduction) {
  return [=](const Op& op) -> std::optional<Rule> {
    if (op.tensor("other")) return pointwise(op);
    return reducing(op, op.has("dim") ? Split::by_decomposing : Split::free, reduction);
  };
}

// The extreme values, and the first index that holds each. A NaN beats every number.
std::vector<Expr> extremum_with_index(const Op& op, Builder& builder) {
  Expr x = builder.operand("self");
  if (!op.has("dim")) x = x.reshape({product(x.shape())});
  const int64_t dim = op.has("dim") ? reduced_dims(op)[0] : 0;
  const int64_t length = x.shape()[dim];
  const Expr best = x.reduce(op.family().ends_with("max") ? "amax" : "amin", {dim});
  const Expr hit =
      x.zip("eq.Tensor", best, DType::boolean).zip("logical_or", x.zip("ne.Tensor", x, DType::boolean));
  Shape line(x.shape().size(), 1);
  line[dim] = length;
  const Expr from_end = builder.arange(length).reshape(line).zip("rsub.Scalar", length);
  const Expr index = (hit.to(DType::int64) * from_end).reduce("amax", {dim}).zip("rsub.Scalar", length);
  return op.family().starts_with("arg") ? std::vector{index} : std::vector{best, index};
}

// The operand as the op would see it after its `dtype` argument, and wide enough to add up.
Expr summand(const Op& op, Builder& builder) {
  const DType dtype = op.result().type.dtype;
  return (op.has("dtype") ? builder.operand("self").to(dtype) : builder.wide("self")).to(accumulation_type(dtype));
}

std::vector<Expr> mean(const Op& op, Builder& builder) { return {summand(op, builder).mean(reduced_dims(op))}; }

std::vector<Expr> variance(const Op& op, Builder& builder) {
  const Shape dims = reduced_dims(op);
  const Expr x = builder.wide("self");
  const Expr average = x.mean(dims);
  const Expr centred = x - average;
  const auto count = static_cast<double>(product(permuted(x.shape(), dims)));
  const Expr result = (centred * centred).sum(dims) / std::max(0.0, count - op.number("correction", 1));
  return {op.family().starts_with("std") ? result.map("sqrt") : result, average};
}

std::vector<Expr> norm(const Op& op, Builder& builder) {
  const Shape dims = reduced_dims(op);
  const Expr x = summand(op, builder);
  const double order = op.number(op.family() == "norm" ? "p" : "ord", 2);
  if (order == 2) return {(x * x).sum(dims).map("sqrt")};
  if (std::isinf(order)) return {x.map("abs").reduce(order > 0 ? "amax" : "amin", dims)};
  if (order == 0) return {x.to(DType::boolean).to(x.type().dtype).sum(dims)};
  const auto power = [](const Expr& base, double exponent) {
    return base.zip("pow.Tensor_Scalar", exponent, "exponent");
  };
  return {power(power(x.map("abs"), order).sum(dims), 1 / order)};
}

std::vector<Expr> both_extremes(const Op& op, Builder& builder) {
  const Expr x = builder.operand("self");
  return {x.reduce("amin", reduced_dims(op)), x.reduce("amax", reduced_dims(op))};
}

}  // namespace

void add_reductions(RuleBook& book) {
  book.add({"sum"}, sum);
  book.add({"nansum", "count_nonzero"}, reduces(Split::free));
  book.add({"prod"}, reduces(Split::free, Reduction::product));
  book.add({"amax", "any", "_is_any_true"}, reduces(Split::free, Reduction::max));
  book.add({"amin", "all", "_is_all_true"}, reduces(Split::free, Reduction::min));
  book.add({"max"}, extremum(Reduction::max), extremum_with_index);
  book.add({"min"}, extremum(Reduction::min), extremum_with_index);
  book.add({"argmax", "argmin"}, reduces(Split::by_decomposing), extremum_with_index);
  book.add({"aminmax"}, reduces(Split::by_decomposing), both_extremes);
  book.add({"mean"}, reduces(Split::by_decomposing), mean);
  book.add({"var", "std", "var_mean", "std_mean"}, reduces(Split::by_decomposing), variance);
  book.add({"linalg_vector_norm", "norm"}, reduces(Split::by_decomposing), norm);
  book.add({"median", "nanmedian", "mode", "kthvalue"}, reduces(Split::never));
}

}  // namespace plait::rules
