#include <algorithm>

#include "base/message.h"
#include "compiler/ops/builder.h"
#include "compiler/ops/families.h"
#include "compiler/ops/lookup.h"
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

Shape shrinking_dims(const Slot& whole, const Slot& part) {
  Shape dims = iota(whole.rank());
  std::erase_if(dims, [&](int64_t d) { return whole[d].size == part[d].size; });
  return dims;
}

// A thin slice of a large tensor is a lookup, so only its elements move. Any other gathers the dimension it cuts.
bool is_thin(const Slot& whole, const Slot& part, int64_t dim) {
  return 8 * part[dim].size <= whole[dim].size && whole.type.bytes() >= 1 << 18 && can_be_picked(whole.type.dtype);
}

std::optional<Rule> slice(const Op& op) {
  Rule rule = along(op, {});
  rule.linear = true;
  for (const int64_t d : shrinking_dims(op.slot(0), op.result())) {
    if (is_thin(op.slot(0), op.result(), d)) rule.tie({op.slot(0)[d]}, Split::by_decomposing);
  }
  return rule;
}

// Those of the `place`-th dimension that shrinks.
Expr sliced_indices(const Op& op, Builder& builder, const Slot& part, int64_t dim, int64_t place) {
  return builder.arange(part[dim].size, op.attribute(concat("start", place)), op.integers("steps")[dim]);
}

std::vector<Expr> slice_by_index(const Op& op, Builder& builder) {
  const Shape dims = shrinking_dims(op.slot(0), op.result());
  Shape places = iota(dims.size());
  std::ranges::stable_partition(places, [&](int64_t i) { return is_thin(op.slot(0), op.result(), dims[i]); });
  Expr x = builder.operand("self");
  for (const int64_t place : places) {
    const Expr index = sliced_indices(op, builder, op.result(), dims[place], place);
    TensorType type = x.type();
    type.shape[dims[place]] = index.shape()[0];
    x = builder.call("aten::index_select", {{"self", x}, {"dim", dims[place]}, {"index", index}}, {type})[0];
    builder.amend([](Call& call) { call.in_bounds = true; });
  }
  return {x};
}

std::optional<Rule> update_slice(const Op& op) {
  Rule rule = along(op, {});
  const Shape dims = shrinking_dims(op.slot(0), op.slot(1));
  if (dims.size() == 1 && is_thin(op.slot(0), op.slot(1), dims[0]))
    rule.tie(sites_at({op.slot(0), op.result()}, dims[0]), Split::by_decomposing);
  return rule;
}

std::vector<Expr> update_by_index(const Op& op, Builder& builder) {
  const int64_t dim = shrinking_dims(op.slot(0), op.slot(1))[0];
  const Builder::Arguments arguments{{"self", builder.operand("self")},
                                     {"dim", dim},
                                     {"index", sliced_indices(op, builder, op.slot(1), dim, 0)},
                                     {"source", builder.operand("update")}};
  std::vector<Expr> results = builder.call("aten::index_copy_", arguments, {op.result().type});
  builder.amend([](Call& call) {
    call.in_bounds = true;
    call.arguments[0].written_result = 0;
  });
  return results;
}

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

// A view through which a fusion body can read, if the condition holds.
FusionRule view_if(const Condition& condition, const PointwiseBody& body) {
  return {[=](const Op& op) {
            return op.slot(0).rank() > 0 && op.result().rank() > 0 && condition(op)
                       ? std::optional(Fusible{Fusible::Role::view})
                       : std::nullopt;
          },
          on_any(body).write};
}

Element same_elements(BodyWriter& w, const Op& /*op*/) { return w.operand(0); }

bool keeps_columns(const Op& op) { return width_of(op.value(op.slot(0))) == width_of(op.value(op.result())); }

bool have_same_rows(const Slot& a, const Slot& b) {
  return a.rank() == b.rank() && std::equal(a.type.shape.begin(), a.type.shape.end() - 1, b.type.shape.begin());
}

// A plain range of the last dimension.
bool cuts_rows(const Op& op, const Slot& whole, const Slot& part) {
  return whole.rank() > 0 && whole[-1].size != part[-1].size && have_same_rows(whole, part) &&
         op.integers("steps").back() == 1;
}

Element whole_row(BodyWriter& w, const Op& op, int operand) {
  return w.widened(w.as(w.operand(operand), w.current.is_integer), width_of(op.value(op.slot(operand))));
}

FusionRule rows_if(const Condition& condition, const PointwiseBody& body) {
  return {[=](const Op& op) { return condition(op) ? std::optional(Fusible{Fusible::Role::rows}) : std::nullopt; },
          on_any(body).write};
}

// Each part is a branch of a GPU's kernel.
bool joins_a_few_rows(const Op& op) {
  const size_t parts = op.node().operands.size();
  return op.dims("dim", op.result().rank()) == Shape{op.result().rank() - 1} && parts > 1 && parts <= 4;
}

Element joined_rows(BodyWriter& w, const Op& op) {
  Element row = whole_row(w, op, 0);
  int64_t size = op.slot(0)[-1].size;
  for (int i = 1; i < std::ssize(op.node().operands); ++i)
    row = w.with_width({size += op.slot(i)[-1].size}, ScalarOp::join, row, whole_row(w, op, i));
  return row;
}

Element sliced_row(BodyWriter& w, const Op& op) {
  // One column is one number for the row, which broadcasts.
  const ScalarOp code = w.current.width.size == 1 ? ScalarOp::pick : ScalarOp::slice;
  return w.with_width(w.current.width, code, whole_row(w, op, 0), w.integer("start0"));
}

Element pasted_row(BodyWriter& w, const Op& op) {
  const Element whole = whole_row(w, op, 0);
  const Element part = whole_row(w, op, 1);
  return w.with_width(w.current.width, ScalarOp::paste, whole, part, w.integer("start0"));
}

}  // namespace

void add_views(OpTable& table) {
  table.add({ops::kReshape}, reshape);
  table.add({ops::kPermute}, permute);
  table.add({ops::kExpand}, pointwise);
  table.add({ops::kSlice}, slice, slice_by_index);
  table.add({ops::kUpdateSlice}, update_slice, update_by_index);
  table.set({ops::kUpdateSlice}, &OpInfo::writes_few,
            [](const Op& op) { return 2 * op.slot(1).type.bytes() <= op.slot(0).type.bytes(); });
  table.add({ops::kBitcast}, [](const Op& op) { return std::optional(along(op, {})); });
  table.add({ops::kStrided, ops::kUpdateStrided}, strided);
  table.add({"unfold_backward"}, unfold_backward);
  table.add({"cat"}, cat);

  const auto fuse = [&](const char* family, const FusionRule& rule) { table.set({family}, &OpInfo::fusion, rule); };
  fuse(ops::kReshape, view_if(keeps_columns, same_elements));
  fuse(ops::kPermute,
       view_if([](const Op& op) { return op.integers("dims").back() == op.result().rank() - 1; }, same_elements));
  fuse(ops::kExpand, view_if([](const Op& op) { return have_same_rows(op.slot(0), op.result()); }, same_elements));
  fuse(ops::kSlice, view_if([](const Op& op) { return cuts_rows(op, op.slot(0), op.result()); }, sliced_row));
  fuse(ops::kUpdateSlice, rows_if([](const Op& op) { return cuts_rows(op, op.slot(0), op.slot(1)); }, pasted_row));
  fuse("cat", rows_if(joins_a_few_rows, joined_rows));
}

}  // namespace plait::rules
