#include <algorithm>
#include <cmath>

#include "compiler/ops/families.h"
#include "ir/ops.h"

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
      rule.tie(sites_at(op.results(), keeps_dims ? d : kept++) + sites_at(op.operands(), d));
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
  const bool greatest = op.family().ends_with("max");
  const Expr best = x.reduce(greatest ? "amax" : "amin", {dim});
  const Expr index =
      builder.call(ops::kFirstExtreme, {{"self", x}, {"dim", dim}, {"best", best}, {"greatest", greatest}},
                   {{best.shape(), DType::int64}})[0];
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
  const Expr x = builder.operand("self");
  const auto [average, squares] = x.moments(dims);
  const auto count = static_cast<double>(product(permuted(x.shape(), dims)));
  const Expr result = squares / std::max(0.0, count - op.number("correction", 1));
  // An infinity turns ATen's running mean into a NaN, as it does the variance.
  return {op.family().starts_with("std") ? result.map("sqrt") : result, average + squares * 0.0};
}

std::vector<Expr> norm(const Op& op, Builder& builder) {
  const Shape dims = reduced_dims(op);
  const Expr x = summand(op, builder);
  const double order = op.number(op.family() == "norm" ? "p" : "ord", 2);
  // ATen takes no power of a single element, which could overflow.
  if (order != 0 && product(permuted(x.shape(), dims)) == 1) return {x.map("abs").sum(dims)};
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

// The dimensions that a reduction takes away, as a fusion body sees them.
enum class Extent : uint8_t { rows, columns, all, other };

Extent extent_of(const Op& op) {
  const int64_t rank = op.slot(0).rank();
  Shape dims = reduced_dims(op);
  std::ranges::sort(dims);
  if (rank == 0) return Extent::other;
  if (dims == iota(rank)) return Extent::all;
  if (dims == Shape{rank - 1}) return Extent::rows;
  return dims == iota(rank - 1) ? Extent::columns : Extent::other;
}

// A `dtype` argument that is narrower than the operand would round it first.
bool keeps_its_digits(const Op& op) {
  const DType dtype = op.result().type.dtype;
  return is_floating(dtype) && (dtype == op.slot(0).type.dtype || dtype == DType::float32);
}

std::optional<Fusible> of_rows(const Op& op) {
  if (extent_of(op) != Extent::rows || !keeps_its_digits(op)) return std::nullopt;
  Fusible about{Fusible::Role::rows, 0};
  if (op.result().rank() < op.slot(0).rank()) about.per_row = {op.result().index};
  return about;
}

std::optional<Fusible> of_any_extent(const Op& op) {
  const Extent extent = extent_of(op);
  const bool over_rows = (extent == Extent::columns || extent == Extent::all) && keeps_its_digits(op);
  std::optional<Fusible> about = over_rows ? Fusible{Fusible::Role::sums_rows, 0} : of_rows(op);
  // ATen's kernel would first copy the operand into the result's dtype.
  const DType given = op.slot(0).type.dtype;
  if (about) about->even_alone = is_floating(given) && given != op.result().type.dtype;
  return about;
}

Element reduce_row(BodyWriter& w, ScalarOp code) { return w.with_width({}, code, w.widened(w.argument("self"))); }

std::vector<Element> sum_body(BodyWriter& w, const Op& op) {
  if (extent_of(op) == Extent::rows) return {reduce_row(w, ScalarOp::row_sum)};
  return {w.widened(w.argument("self")).map(extent_of(op) == Extent::all ? ScalarOp::total : ScalarOp::column_sum)};
}

std::vector<Element> mean_body(BodyWriter& w, const Op& op) {
  return {reduce_row(w, ScalarOp::row_sum) / w.constant(static_cast<double>(op.slot(0)[-1].size))};
}

bool is_plain_norm(const Op& op) {
  const Extent extent = extent_of(op);
  return op.number("ord", 2) == 2 && (extent == Extent::rows || extent == Extent::all);
}

}  // namespace

void add_reductions(OpTable& table) {
  table.add({"sum"}, sum);
  table.add({"nansum", "count_nonzero", ops::kMoment}, reduces(Split::free));
  table.add({"prod"}, reduces(Split::free, Reduction::product));
  table.add({"amax", "any", "_is_any_true"}, reduces(Split::free, Reduction::max));
  table.add({"amin", "all", "_is_all_true", ops::kFirstExtreme}, reduces(Split::free, Reduction::min));
  table.add({"max"}, extremum(Reduction::max), extremum_with_index);
  table.add({"min"}, extremum(Reduction::min), extremum_with_index);
  table.add({"argmax", "argmin"}, reduces(Split::by_decomposing), extremum_with_index);
  table.add({"aminmax"}, reduces(Split::by_decomposing), both_extremes);
  table.add({"mean"}, reduces(Split::by_decomposing), mean);
  table.add({"var", "std", "var_mean", "std_mean"}, reduces(Split::by_decomposing), variance);
  table.add({"linalg_vector_norm", "norm"}, reduces(Split::by_decomposing), norm);
  table.add({"median", "nanmedian", "mode", "kthvalue"}, reduces(Split::never));

  table.set({"sum"}, &OpInfo::fusion, {of_any_extent, sum_body});
  table.set({"mean"}, &OpInfo::fusion, {of_rows, mean_body});
  table.set({"amax"}, &OpInfo::fusion,
            {of_rows, [](BodyWriter& w, const Op&) { return std::vector{reduce_row(w, ScalarOp::row_max)}; }});
  table.set({"linalg_vector_norm"}, &OpInfo::fuses_decomposed, is_plain_norm);
}

}  // namespace plait::rules
