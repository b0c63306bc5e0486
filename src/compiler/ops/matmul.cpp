#include <map>

#include "compiler/ops/families.h"
#include "ir/ops.h"

namespace plait::rules {
namespace {

struct Einsum {
  std::string left;
  std::string right;
  std::string result;

  // "mk,kn->mn"
  explicit Einsum(const std::string& formula) {
    const size_t comma = formula.find(',');
    const size_t arrow = formula.find("->");
    left = formula.substr(0, comma);
    right = formula.substr(comma + 1, arrow - comma - 1);
    result = formula.substr(arrow + 2);
  }

  // `added` broadcasts to the result. It must go in once, so a contraction beside it cannot simply be split.
  // Capital letters cannot be split at all.
  Rule rule(const Op& op, const Slot& a, const Slot& b, const Slot& added = {}) const {
    std::map<char, std::vector<Site>> sites;
    for (const auto& [letters, tensor] : {std::pair{left, a}, {right, b}, {result, op.result()}}) {
      for (int64_t d = 0; d < std::ssize(letters); ++d) sites[letters[d]].push_back(tensor[d]);
    }
    Rule made(op);
    for (auto& [letter, tied] : sites) {
      if (std::isupper(letter) != 0) continue;
      const size_t place = result.find(letter);
      if (place == std::string::npos) {
        // With alpha 0, whether an infinity in the matrices counts is for the kernel to say.
        if (op.number("alpha", 1) != 0) made.tie(tied, added ? Split::by_decomposing : Split::free);
      } else {
        tied.push_back(added[static_cast<int64_t>(place - result.size())]);
        made.tie_broadcast(tied);
      }
    }
    return made;
  }
};

RuleMaker einsum(const std::string& formula) {
  return [terms = Einsum(formula)](const Op& op) { return std::optional(terms.rule(op, op.slot(0), op.slot(1))); };
}

// beta * self + alpha * einsum(formula)
RuleMaker einsum_plus(const std::string& formula) {
  return [terms = Einsum(formula)](const Op& op) {
    return std::optional(terms.rule(op, op.slot(1), op.slot(2), op.slot(0)));
  };
}

Decomposition matmul_then_add(const std::string& matmul_op, const std::string& second) {
  return [=](const Op& op, Builder& builder) {
    const auto operand = [&](int index) { return Expr(builder, op.node().operands[index]); };
    const auto scaled = [&](const Expr& x, const char* by) {
      return op.number(by, 0) == 1 ? x : x.zip("mul.Scalar", op.attribute(by));
    };
    // The result is rounded once, after the addition.
    const TensorType wide{op.result().type.shape, builder.graph().partial_type(op.result().type.dtype)};
    const auto factor = [&](int index) {
      return op_info(op_family(matmul_op)).widens_itself ? operand(index) : operand(index).to(wide.dtype);
    };
    const Expr made =
        scaled(builder.call(matmul_op, {{"self", factor(1)}, {second, factor(2)}}, {wide})[0], "alpha");
    // With beta 0, even a NaN in `self` is ignored.
    return std::vector{op.number("beta", 1) == 0 ? made : made + scaled(operand(0).to(wide.dtype), "beta")};
  };
}

// The offsets cut one dimension into groups, so that dimension stays whole. Splitting the groups splits a layer's
// experts.
std::optional<Rule> grouped_mm(const Op& op) {
  const Slot a = op.slot(0);
  const Slot b = op.slot(1);
  if (op.tensor("bias")) return std::nullopt;
  if (a.rank() == 3) return Einsum(b.rank() == 3 ? "gmk,gkn->gmn" : "Gmk,kN->mN").rule(op, a, b);
  Rule rule = Einsum(b.rank() == 3 ? "Mk,Gkn->Mn" : "mK,Kn->Gmn").rule(op, a, b);
  rule.tie_indexed({(b.rank() == 3 ? b : op.result())[0]});
  return rule;
}

std::function<double(const Op&)> flops_with_left(int left) {
  return [=](const Op& op) {
    return 2 * op.shard_elements(op.result()) * static_cast<double>(op.shard(op.slot(left)).back());
  };
}

// The rows are taken to be shared equally by the groups.
double grouped_flops(const Op& op) {
  const Value& by_group = op.value(op.result().rank() == 3 ? op.result() : op.slot(1));
  const int64_t shares = op.slot(0).rank() == 2 ? tile_count(axes_of(by_group.sharding.dims[0])) : 1;
  return 2 * op.shard_elements(op.slot(0)) * static_cast<double>(op.shard(op.slot(1)).back()) /
         static_cast<double>(shares);
}

}  // namespace

void add_matmul(OpTable& table) {
  table.add({"mm"}, einsum("mk,kn->mn"));
  table.add({"bmm"}, einsum("bmk,bkn->bmn"));
  table.add({"mv"}, einsum("mk,k->m"));
  table.add({"dot", "vdot"}, einsum("k,k->"));
  table.add({"addmm"}, einsum_plus("mk,kn->mn"), matmul_then_add("aten::mm", "mat2"));
  table.add({"baddbmm"}, einsum_plus("bmk,bkn->bmn"), matmul_then_add("aten::bmm", "mat2"));
  table.add({"addmv"}, einsum_plus("mk,k->m"), matmul_then_add("aten::mv", "vec"));
  table.add({"addr"}, einsum_plus("m,n->mn"));
  table.add({"addbmm"}, einsum_plus("BmK,BKn->mn"));
  table.add({"_grouped_mm"}, grouped_mm);

  table.set({"mm", "bmm", "_grouped_mm"}, &OpInfo::widens_itself, true);
  table.set({"mm", "bmm", "mv"}, &OpInfo::flops, flops_with_left(0));
  table.set({"addmm", "baddbmm", "addmv", ops::kAddMatmul}, &OpInfo::flops, flops_with_left(1));
  table.set({ops::kMmBulk}, &OpInfo::flops,
            [](const Op& op) { return flops_with_left(op.tensor("mat1").index)(op); });
  table.set({"_grouped_mm"}, &OpInfo::flops, grouped_flops);
}

}  // namespace plait::rules
