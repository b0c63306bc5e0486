#include "base/message.h"
#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

// ATen's numbers for a loss's `reduction`.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;
constexpr int64_t kSum = 2;

bool averages(const Op& op) { return op.integer("reduction") == kMean; }
std::string functional_name(const Op& op) { return concat("aten::", op.family()); }

// The kernel of a mean would divide by its own shard's count, and that of a sum would round its own shard's.
std::optional<Rule> elementwise_loss(const Op& op) {
  const bool is_whole = op.tensor("grad_output") ? averages(op) : op.integer("reduction") != kNone;
  Rule rule = broadcasting(op, is_whole ? Split::by_decomposing : Split::free);
  rule.may_fail = op.family() == "binary_cross_entropy";
  return rule;
}

Shape shape_of_losses(const Op& op) {
  return broadcast(op.tensor("self").type.shape, op.tensor("target").type.shape);
}

// As in ATen, each element's loss is rounded first.
std::vector<Expr> reduce_afterwards(const Op& op, Builder& builder) {
  const TensorType each{shape_of_losses(op), op.result().type.dtype};
  const Expr losses =
      builder.call_again(functional_name(op), {{"reduction", kNone}}, {each})[0].to(accumulation_type(each.dtype));
  return {averages(op) ? losses.mean(iota(each.rank())) : losses.sum(iota(each.rank()))};
}

std::vector<Expr> divide_then_spread(const Op& op, Builder& builder) {
  const Expr share = builder.wide("grad_output") / static_cast<double>(product(shape_of_losses(op)));
  // Twice the difference could overflow before it is divided.
  if (op.family() == "mse_loss_backward") return {(builder.wide("self") - builder.wide("target")) * (share * 2)};
  const Builder::Arguments changes{{"reduction", kSum},
                                   {"grad_output", share},
                                   {"self", builder.wide("self")},
                                   {"target", builder.wide("target")},
                                   {"weight", builder.wide("weight")}};
  const TensorType type = op.result().type;
  return builder.call_again(functional_name(op), changes, {{type.shape, accumulation_type(type.dtype)}});
}

// self is [C], [N, C] or [N, C, H, W]; `scores` have its shape, and `each` have the target's.
Rule class_loss(const Op& op, const std::vector<Slot>& scores, std::vector<Slot> each) {
  Rule rule(op);
  const int64_t rank = scores[0].rank();
  const int64_t classes = rank == 1 ? 0 : 1;
  each.push_back(op.tensor("target"));
  for (int64_t d = 0; d < rank; ++d) {
    std::vector<Site> sites = sites_at(scores, d);
    if (d == classes) {
      sites.push_back(op.tensor("weight")[0]);
      rule.tie(sites, rank == 1 ? Split::never : Split::by_offset);
    } else {
      for (const Site& site : sites_at(each, d == 0 ? 0 : d - 1)) sites.push_back(site);
      rule.tie(sites);
    }
  }
  return rule;
}

std::optional<Rule> nll_loss(const Op& op) {
  Rule rule = class_loss(op, {op.tensor("self")}, {op.result()});
  rule.may_fail = true;
  for (Factor& factor : rule.factors) {
    if (averages(op)) factor.split = Split::by_decomposing;
  }
  return rule;
}

// Backward needs this. Since it comes from the targets alone, backward can begin before the last row is scored.
Expr total_weight(const Op& op, Builder& builder, DType dtype) {
  const Shape& shape = op.tensor("target").type.shape;
  const Expr target = builder.operand("target").to(DType::int64);
  const Builder::Arguments comparison{{"self", target}, {"other", op.integer("ignore_index")}};
  const Expr counts = builder.call("aten::ne.Scalar", comparison, {{shape, DType::boolean}}, true)[0];
  if (!op.tensor("weight")) return counts.to(dtype).sum(iota(shape.size())).reshape({});
  // The loss itself checks the targets.
  const Expr classes =
      target.zip("clamp_min", int64_t{0}, "min").zip("clamp_max", op.tensor("weight")[0].size - 1, "max");
  const Builder::Arguments lookup{
      {"self", builder.wide("weight")}, {"dim", int64_t{0}}, {"index", classes.reshape({product(shape)})}};
  const Expr weights = builder.call("aten::index_select", lookup, {{{product(shape)}, dtype}})[0];
  builder.amend([](Call& call) { call.in_bounds = true; });
  const Builder::Arguments masking{
      {"self", weights.reshape(shape)}, {"mask", counts.map("logical_not")}, {"value", int64_t{0}}};
  return builder.call("aten::masked_fill.Scalar", masking, {{shape, dtype}})[0].sum(iota(shape.size())).reshape({});
}

std::vector<Expr> nll_sum_then_divide(const Op& op, Builder& builder) {
  const TensorType total{{}, accumulation_type(op.result().type.dtype)};
  const Builder::Arguments changes{
      {"reduction", kSum}, {"self", builder.wide("self")}, {"weight", builder.wide("weight")}};
  const std::vector<Expr> sums = builder.call_again(functional_name(op), changes, {total, total});
  const Expr count = op.tensor("target").rank() == 0 ? sums[1] : total_weight(op, builder, total.dtype);
  return {sums[0] / count, count};
}

std::optional<Rule> nll_loss_backward(const Op& op) {
  const bool per_example = op.integer("reduction") == kNone;
  return class_loss(op, {op.tensor("self"), op.result()}, {per_example ? op.tensor("grad_output") : Slot{}});
}

std::vector<IndexBounds> bounds_of_targets(const Op& op) {
  const Slot scores = op.tensor("self");
  return {{op.tensor("target").index, 0, scores[scores.rank() == 1 ? 0 : 1].size - 1, "Target {} is out of bounds.",
           true, op.integer("ignore_index")}};
}

std::vector<IndexBounds> bounds_of_probabilities(const Op& op) {
  return {{op.tensor("self").index, 0, 1, "all elements of input should be between 0 and 1", false},
          {op.tensor("target").index, 0, 1, "all elements of target should be between 0 and 1", false}};
}

// Rows of scores, with a target for each.
bool has_rows_of_classes(const Op& op) {
  const Slot scores = op.tensor("self");
  return scores.rank() == 2 && width_of(op.value(scores)).tiling.size() <= 1 &&
         op.tensor("target").type.dtype == DType::int64 &&
         (!op.tensor("weight") || op.tensor("weight").type.dtype == scores.type.dtype);
}

// What a row's target means to a device, which may have only some of the classes.
struct Target {
  Element id;
  Element local;
  // Whether it is not ignored, and is among the device's classes.
  Element counts;
  Element weight;

  Target(BodyWriter& w, const Op& op) : id(w.given("target")) {
    local = id;
    counts = id.map(ScalarOp::ne, w.integer("ignore_index"));
    if (!width_of(op.value(op.tensor("self"))).tiling.empty()) {
      local = id - w.with_width({}, ScalarOp::pick, w.column(), id.like(0));
      counts = counts * w.with_width({}, ScalarOp::pick, w.column(), local).map(ScalarOp::eq, id);
    }
    weight = op.tensor("weight") ? of(w, w.argument("weight")) : w.constant(1);
  }

  Element of(BodyWriter& w, Element row) const { return w.with_width({}, ScalarOp::pick, w.widened(row), local); }
  Element or_zero(Element x) const { return counts.select(x, x.like(0)); }
};

std::optional<Fusible> nll_fusible(const Op& op) {
  if (!has_rows_of_classes(op) || averages(op)) return std::nullopt;
  Fusible about{Fusible::Role::sums_rows, op.tensor("self").index, {op.tensor("target").index}};
  if (op.integer("reduction") == kNone) about.per_row.push_back(op.result().index);
  return about;
}

std::vector<Element> nll_body(BodyWriter& w, const Op& op) {
  const Target target(w, op);
  const Element loss = target.or_zero(-(target.of(w, w.argument("self")) * target.weight));
  if (op.integer("reduction") == kNone) return {loss, w.constant(0).map(ScalarOp::total)};
  return {loss.map(ScalarOp::total), target.or_zero(target.weight).map(ScalarOp::total)};
}

std::optional<Fusible> nll_backward_fusible(const Op& op) {
  if (!has_rows_of_classes(op)) return std::nullopt;
  Fusible about{.role = Fusible::Role::rows,
                .per_row = {op.tensor("target").index},
                .even_alone = true,
                .unread = op.tensor("self").index};
  if (op.integer("reduction") == kNone) about.per_row.push_back(op.tensor("grad_output").index);
  return about;
}

std::vector<Element> nll_backward_body(BodyWriter& w, const Op& op) {
  const Target target(w, op);
  const Element share =
      averages(op) ? w.argument("grad_output") / w.argument("total_weight") : w.argument("grad_output");
  return {w.column().map(ScalarOp::eq, target.id).select(target.or_zero(-share * target.weight), w.constant(0))};
}

}  // namespace

void add_losses(OpTable& table) {
  for (const std::string loss : {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}) {
    table.add({loss}, elementwise_loss, reduce_afterwards);
    table.add({loss + "_backward"}, elementwise_loss, divide_then_spread);
  }
  table.add({"nll_loss_forward", "nll_loss2d_forward"}, nll_loss, nll_sum_then_divide);
  table.add({"nll_loss_backward", "nll_loss2d_backward"}, nll_loss_backward);

  table.set({"nll_loss_forward", "nll_loss2d_forward"}, &OpInfo::index_bounds, bounds_of_targets);
  table.set({"nll_loss_backward", "nll_loss2d_backward"}, &OpInfo::index_bounds, bounds_of_targets);
  table.set({"binary_cross_entropy"}, &OpInfo::index_bounds, bounds_of_probabilities);
  table.set({"nll_loss_forward"}, &OpInfo::fuses_decomposed,
            [](const Op& op) { return has_rows_of_classes(op) && averages(op); });
  table.set({"nll_loss_forward"}, &OpInfo::fusion, {nll_fusible, nll_body});
  table.set({"nll_loss_backward"}, &OpInfo::fusion, {nll_backward_fusible, nll_backward_body});
}

}  // namespace plait::rules
