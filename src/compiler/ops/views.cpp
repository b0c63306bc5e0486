#include "compiler/ops/families.h"
#include "ir/ops.h"

namespace plait::rules {
namespace {

// Walks a shape from the major end, a factor at a time.
struct Cursor {
  Slot tensor;
  int64_t dim = 0;
  int64_t left = tensor.rank() > 0 ? tensor.type.shape[0] : 1;
  int64_t taken = 1;

  bool done() const { return dim >= tensor.rank(); }
  bool at_unit() const { return !done() && tensor.type.shape[dim] == 1; }
  // Past the end, a dimension of size 1 on the other side joins the last one here.
  Site site() const { return tensor[done() ? -1 : dim]; }

  void take(int64_t size) {
    left /= size;
    taken *= size;
    if (left == 1 && ++dim < tensor.rank()) left = tensor.type.shape[dim];
  }
};

// The factors are the factors that both shapes share: [4, 16, 8] -> [64, 8] is "abc -> (ab)c".
std::optional<Rule> reshape(const Op& op) {
  Rule rule(op);
  rule.linear = true;
  Cursor from{op.tensor("self")};
  Cursor to{op.result()};
  if (product(from.tensor.type.shape) == 0 || from.done() || to.done()) return rule;
  while (!from.done() || !to.done()) {
    if (from.at_unit() || to.at_unit()) {
      rule.tie_part({from.site(), to.site()}, 1);
      for (Cursor* cursor : {&from, &to}) {
        if (cursor->at_unit()) cursor->take(1);
      }
      continue;
    }
    const int64_t shared = std::gcd(from.left, to.left);
    if (shared > 1) {
      rule.tie_part({from.site(), to.site()}, shared);
      from.take(shared);
      to.take(shared);
      continue;
    }
    // As in [3, 4] -> [2, 6]: nothing can be split until the two sides meet again.
    do {
      Cursor& behind = from.taken <= to.taken ? from : to;
      rule.tie_part({behind.site()}, behind.left, Split::never);
      behind.take(behind.left);
    } while (from.taken != to.taken);
  }
  return rule;
}

std::optional<Rule> permute(const Op& op) {
  Rule rule(op);
  rule.linear = true;
  const Shape dims = op.integers("dims");
  for (int64_t d = 0; d < std::ssize(dims); ++d) rule.tie({op.tensor("self")[dims[d]], op.result()[d]});
  return rule;
}

// Only the dimensions that keep their size can be split.
std::optional<Rule> slice(const Op& op) {
  Rule rule = along(op, {});
  rule.linear = true;
  return rule;
}

std::optional<Rule> update_slice(const Op& op) { return along(op, {}); }

std::optional<Rule> strided(const Op& op) {
  Rule rule(op);
  for (int64_t d = 0; d + 1 < op.slot(0).rank(); ++d) rule.tie(sites_at(op.operands_and_results(), d));
  return rule;
}

std::optional<Rule> unfold_backward(const Op& op) {
  Rule rule(op);
  const Slot result = op.result();
  for (const int64_t d : other_dims(op.dims("dim", result.rank()), result.rank()))
    rule.tie({op.slot(0)[d], result[d]});
  rule.localize("input_sizes", result);
  return rule;
}

std::optional<Rule> cat(const Op& op) {
  const Slot result = op.result();
  Rule rule(op);
  std::vector<Slot> tensors = op.operands_and_results();
  // An empty tensor of one dimension may stand among any others.
  std::erase_if(tensors, [&](const Slot& tensor) { return tensor.rank() != result.rank(); });
  for (const int64_t d : other_dims(op.dims("dim", result.rank()), result.rank())) rule.tie(sites_at(tensors, d));
  return rule;
}

}  // namespace

void add_views(RuleBook& book) {
  book.add({ops::kReshape}, reshape);
  book.add({ops::kPermute}, permute);
  book.add({ops::kExpand}, pointwise);
  book.add({ops::kSlice}, slice);
  book.add({ops::kUpdateSlice, ops::kBitcast}, update_slice);
  book.add({ops::kStrided, ops::kUpdateStrided}, strided);
  book.add({"unfold_backward"}, unfold_backward);
  book.add({"cat"}, cat);
}

}  // namespace plait::rules
