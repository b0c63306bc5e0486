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

// The kernel of a mean would divide by its own shard's count, so it becomes a sum and a division.
std::optional<Rule> elementwise_loss(const Op& op) {
  Rule rule = broadcasting(op, averages(op) ? Split::by_decomposing : Split::free);
  rule.may_fail = op.family() == "binary_cross_entropy";
  return rule;
}

double element_count(const Op& op) {
  const Rule rule = broadcasting(op);
  double count = product(op.tensor("self").type.shape) == 0 ? 0 : 1;
  for (const Factor& factor : rule.factors) count *= static_cast<double>(factor.size);
  return count;
}

std::vector<Expr> sum_then_divide(const Op& op, Builder& builder) {
  const TensorType total{{}, accumulation_type(op.result().type.dtype)};
  const Builder::Arguments changes{{"reduction", kSum},
                                   {"self", builder.wide("self")},
                                   {"target", builder.wide("target")},
                                   {"weight", builder.wide("weight")}};
  return {builder.call_again(functional_name(op), changes, {total})[0] / element_count(op)};
}

std::vector<Expr> divide_then_spread(const Op& op, Builder& builder) {
  const Expr share = builder.operand("grad_output") / element_count(op);
  return builder.call_again(functional_name(op), {{"reduction", kSum}, {"grad_output", share}}, {op.result().type});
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

std::vector<Expr> nll_sum_then_divide(const Op& op, Builder& builder) {
  const TensorType total{{}, accumulation_type(op.result().type.dtype)};
  const Builder::Arguments changes{
      {"reduction", kSum}, {"self", builder.wide("self")}, {"weight", builder.wide("weight")}};
  const std::vector<Expr> sums = builder.call_again(functional_name(op), changes, {total, total});
  return {sums[0] / sums[1], sums[1]};
}

std::optional<Rule> nll_loss_backward(const Op& op) {
  const bool per_example = op.integer("reduction") == kNone;
  return class_loss(op, {op.tensor("self"), op.result()}, {per_example ? op.tensor("grad_output") : Slot{}});
}

}  // namespace

void add_losses(RuleBook& book) {
  for (const std::string loss : {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}) {
    book.add({loss}, elementwise_loss, sum_then_divide);
    book.add({loss + "_backward"}, elementwise_loss, divide_then_spread);
  }
  book.add({"nll_loss_forward", "nll_loss2d_forward"}, nll_loss, nll_sum_then_divide);
  book.add({"nll_loss_backward", "nll_loss2d_backward"}, nll_loss_backward);
}

}  // namespace plait::rules
